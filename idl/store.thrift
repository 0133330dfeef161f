// The Store service: weights, uploads and leases on the data.
// Binary protocol, framed transport, multiplexed under the name "Store".
// A client that was generated from an earlier release's file goes on working, in all that docs/protocol.md shows.

// psserver's own daemons and libraries work only with a ps of the same number.
const i32 PROTOCOL = 3

enum ErrorCode {
  INVALID = 1,       // the call is malformed, or its values are wrong
  UNAUTHORIZED = 2,
  NO_SESSION = 3,    // join again, then repeat the call
  NOT_READY = 4,     // the ps has no weights, or no model
  LIMIT = 5,         // the call can never fit
  BUSY = 6,          // the call may fit later
  INTERNAL = 7,
}

exception Failure {
  1: required ErrorCode code,
  2: required string message,
}

// Steps repeat after a restore, so each start of a ps is a new generation.
struct Version {
  1: required i64 generation,
  2: required i64 step,
}

enum Role {
  TRAINABLE = 1,
  AVERAGED = 2,      // uploads carry a value, which is blended in
  FROZEN = 3,        // changed only by an upload of PARAMETERS, or as a round carries it
}

struct Tensor {
  1: required string name,
  2: required list<i64> shape,
  3: required string dtype,      // a NumPy name; values are little-endian, in C order
  4: Role role = Role.TRAINABLE,
  5: double blend = 1.0,         // AVERAGED: the share that one step's value gets
  6: bool table = 0,             // its rows, along the first axis, can travel by id
}

// The blob holds just these rows of a table.
struct Rows {
  1: required i32 tensor,
  2: required binary ids,        // little-endian i64, ascending and distinct
}

// Part of a run of bytes that may be larger than a frame. The chunks are to be
// concatenated; their borders mean nothing. Write the fields in this order.
struct Piece {
  1: required i64 total,
  2: i64 offset = 0,
  3: required list<binary> chunks,
  4: optional i64 checksum,      // the XXH3-64 of the chunks. The ps gives it, and checks it if you do.
}

enum Codec {
  RAW = 1,
  LOSSLESS = 2,
  BF16 = 3,
  INT8 = 4,
  TOPK = 5,          // in a download, this and the next two are added to the values at `have`
  INT4 = 6,
  INT2 = 7,
}

struct Section {
  1: required i32 tensor,        // position in the layout
  2: required i64 size,          // bytes
  3: Codec codec = Codec.RAW,
  4: optional bool by_rows,      // it begins with a bit for each row of a matrix, and has only the marked rows' values
  5: optional bool corrects,     // in a download that is `exact`: it turns the values at `have` into the ps's own
  6: optional bool dithered,     // with INT8 or INT4: a change, rounded at random, whose codes are compressed
}

// Sections lie back to back. A call carries its blob's last piece, after `stage`
// has carried the others. A reply carries the first, and `fetch` the others.
struct Blob {
  1: required list<Section> sections,
  2: required Piece piece,
}

// Positions start..stop-1 of the job's samples, counted across all epochs.
struct Lease {
  1: required i64 generation,
  2: required i64 id,
  3: required i64 start,
  4: required i64 stop,
  5: required double learning_rate,   // for local steps
  6: required double delta_scale,     // likewise
}

enum JobState {
  SERVING = 1,       // a plain store, which has no data to lease
  TRAINING = 2,
  FINISHED = 3,      // every sample is applied
  EXPORTED = 4,      // ... and the results are written
  STOPPING = 5,
}

// A copy's data in an epoch for which each has its own.
struct OwnData {
  1: required string owner,              // the same when the copy starts again
  2: required i64 batches,
  3: string digest = "",                 // two owners must not have the same
}

// Of a script's job; see fits.thrift.
struct Epoch {
  1: required i32 call,
  2: required i32 number,
  4: optional binary steering,           // from the chief: what its callbacks have changed
  5: optional OwnData own,
}

// What the batches behind a script's delta held.
struct Tally {
  1: required i64 samples,
  3: required string stretch,            // names a run of steps; its latest record takes the place of the earlier
  4: required binary record,             // for the chief
  5: optional binary shared,             // for all copies, while the epoch is open
}

struct Shared {
  1: required string stretch,
  2: required binary shared,
}

// How a step or a merge combines the uploads of a tensor that is not TRAINABLE.
enum Rule {
  BLEND = 1,         // each carries what its steps saw; their mean is blended in, as by all of those steps
  SUM = 2,           // each carries a change
  LATEST = 3,        // the value of the one with the most steps
  MAX = 4,
  MIN = 5,
}

struct Carry {
  1: required i32 tensor,
  2: required Rule rule,
  3: double blend = 1.0,
}

struct Attachment {
  1: optional Piece piece,
  2: bool is_coming = 0,                 // a worker has been asked for it
}

// In a job of rounds: what a worker has measured since its last claim.
struct Pace {
  1: required i32 batch_size,
  2: optional double step_seconds,
  3: optional double exchange_seconds,   // from the end of its round until it had the merge
  4: optional Codec codec,               // of that exchange
  5: double cpu_seconds = 0.0,           // spent on that exchange
  6: double pause_seconds = 0.0,         // in which it copied weights instead of training
  7: optional Epoch epoch,               // any but the open one is FINISHED
  8: bool must_finish = 0,               // its optimizer or constraints change the weights once training is over
  9: double most_momentum = 1.0,         // of the merge, under which its optimizer is stable
}

// A worker sends its delta after `seconds` or `steps`, or when it has no data left.
struct RoundPlan {
  1: required Version version,
  2: required double seconds,            // from now
  3: required i32 steps,
  4: required Codec codec,
  6: required i64 samples_applied,
  7: required i32 workers,               // that train; the more, the more momentum the merge has
  9: optional binary steering,           // the chief's
  11: bool keeps_slots = 0,              // this worker attaches its optimizer's slots now and then
  12: bool slots_wanted = 0,             // ... and now, since another waits for them
  13: bool has_trained = 0,              // the job is past its first merges, so new slots would set it back
  14: bool finish = 0,                   // all is merged: this worker finishes the weights, and claims again
  15: i64 own_start = 0,                 // with own data: the position of this copy's first batch
  16: optional list<i64> own_sizes,      // ... and the batches of each copy
  17: i32 owner = 0,                     // ... and this one's place among them
  18: optional list<Shared> shared,      // of all stretches of a script's open epoch
}

// Every lease that the session holds. None, while TRAINING, means "ask again".
struct Grant {
  1: required JobState state,
  2: required list<Lease> leases,
  3: optional RoundPlan plan,
}

enum Kind {
  GRADIENT = 1,
  DELTA = 2,
  PARAMETERS = 3,
}

struct Upload {
  1: required i64 sequence,      // rises with each new upload; a retry repeats it
  2: required Blob blob,
  3: Kind kind = Kind.GRADIENT,
  4: optional Version base,      // computed from; for PARAMETERS, the version that must still be current
  5: i64 samples = 1,
  6: i32 steps = 1,              // batches behind a DELTA
  7: double scale = 1.0,         // multiplies a DELTA
  8: optional double loss,
  9: optional Lease lease,       // commits with this upload
  10: i32 want_leases = 0,       // how many to hold afterwards
  11: optional list<Rows> rows,
  12: optional string deposit,   // with several ps: commit this; only `want_leases` counts beside it
  13: optional list<Lease> round,   // a DELTA for the next merge, and the trained range of each lease that it commits
  14: optional Tally tally,
  15: optional list<Carry> carried,   // of a DELTA: a tensor that has none is blended as its layout says
}

enum Outcome {
  APPLIED = 1,
  GATHERED = 2,      // admitted to a step that waits for more gradients, or to the next merge
  REFUSED = 3,
}

struct Receipt {
  1: required Outcome outcome,
  2: required Version version,
  3: string reason = "",
  4: optional Grant grant,
}

struct Download {
  1: Codec codec = Codec.RAW,
  2: optional Version have,      // tensors unchanged since then are left out
  3: optional list<i32> tensors,
  4: optional list<Rows> rows,   // of tables that are among `tensors`
  5: optional bool by_rows,      // the caller reads sections that have only the rows that changed since `have`
  6: optional map<i32, string> digests,   // XXH3-64 of the caller's tensors, as text; those that match are left out
  7: optional bool exact,        // under TOPK, INT4 and INT2: the weights themselves, and not the workers' view
  8: optional bool dithered,     // under INT4 and INT2: the caller reads such sections, and follows their view
}

struct Weights {
  1: required Version version,
  2: required Blob blob,
  3: optional i64 ticket,        // with several ps: the blob is empty; `collect` this from each
}

struct Exchanged {
  1: required Receipt receipt,
  2: optional Weights weights,   // present when the upload was APPLIED
}

// Sent as a step begins, to ask for the weights of the step after it.
struct Prefetch {
  1: required i64 ticket,        // rises with each step
  2: optional double step_seconds,       // of the step that just ended
  3: optional double transfer_seconds,   // of the last push, less the time it was held
}

struct Push {
  1: required double held_seconds,
  2: optional Weights weights,   // absent: not due yet, call again with the same ticket
}

struct Description {
  1: optional list<Tensor> layout,
  2: required string job,        // JSON
  3: optional list<string> shards,   // with several ps: each one's host:port, or "" until it has attached
}

struct Timing {
  1: required i64 count,
  2: required double total,      // seconds, like the rest
  3: required double hidden,     // the part of total that no step waited for
  4: required double p50,
  5: required double p99,
}

// What a worker's steps have taken of its machine's CPU.
struct Processor {
  1: required string machine,
  2: required i32 cores,
  3: required double seconds,
}

// A callback that a script has been in since its last heartbeat or longer.
struct Callback {
  1: required string name,
  2: required double seconds,
  3: required string stack,      // one line, from the callback inwards
}

// What a worker has measured since it started.
struct Report {
  1: required map<string, Timing> stopwatch,
  2: i64 prefetch_hits = 0,
  3: i64 prefetch_misses = 0,
  4: i64 pushes = 0,
  5: i64 wasted_bytes = 0,
  6: i64 planned_uploads = 0,    // by a script that knows, so that its copies can end together
  7: optional string vocabularies,   // of a script's model, as a digest; copies must agree
  8: optional Callback callback,
  9: optional Processor processor,
}

// For the timeline: what a worker's stopwatch has timed since the last call.
struct Spans {
  1: required double now,        // on its own clock
  2: required binary spans,      // three little-endian doubles each: the phase's number, start, seconds
}

struct Totals {
  1: i64 samples_applied = 0,
  2: i64 updates_applied = 0,
  3: i64 updates_refused = 0,
  4: i64 total_staleness = 0,
  5: i64 max_staleness = 0,
  6: i64 bytes_up = 0,
  7: i64 bytes_down = 0,
}

struct WorkerStatus {
  1: required string name,
  2: required string device,
  3: required string state,      // active, left or lost
  4: required Totals totals,
  5: optional Report report,
  6: optional map<string, double> step,   // seconds in each part of a recent step
  7: optional bool is_worker,             // as it said on joining
  8: optional double silent_seconds,      // since this ps last heard from it
  9: optional i64 recent_samples,         // of an active one: in the job's last ten seconds, and two updates at least
}

struct ShardStatus {
  1: required string address,
  2: required i64 bytes_up,
  3: required i64 bytes_down,
}

struct Problem {
  1: required string kind,       // callback, checkpoint, divergence, log, results, shards or workers
  2: required string reason,
}

struct Event {
  1: required double time,       // seconds since 1970
  2: required string text,
}

// What only a launcher or a worker can know of a job's end.
enum Ending {
  FINISHED = 1,      // the script has run to its end
  FAILED = 2,
  DIVERGED = 3,      // in one worker; it is the job's end unless training goes on
}

struct Stopped {
  1: required bool done,
  2: optional string failure,    // why the job has failed, or its last checkpoint or results are not written
}

struct Status {
  1: required Version version,
  2: required JobState state,
  3: required Totals totals,
  4: required double train_seconds,
  5: required list<WorkerStatus> workers,
  6: required map<string, Timing> stopwatch,
  7: optional i64 samples_total,
  8: optional double loss,
  9: optional Version checkpoint,
  10: optional double checkpoint_age,       // seconds
  11: double samples_per_second = 0.0,      // lately; over the whole job once it is finished
  12: double service_seconds = 0.0,         // of ps 0's processor time for each update
  13: optional list<i64> staleness,         // updates that were 0, 1, ... 15, 16 to 31, 32 to 63, ... stale
  14: optional map<string, double> scores,  // of the latest evaluation
  15: optional list<ShardStatus> shards,
  16: optional list<Problem> problems,      // none in a healthy job
  17: optional list<Event> events,          // the latest, oldest first
  18: optional i32 epoch,                   // that is under way, from 1
  19: optional i32 epochs,
  20: optional i32 trainers,                // workers that take data now
  21: optional bool in_rounds,
  22: optional string script,               // whose calls of `fit` are the job
  23: optional i32 call,                    // the last that has begun, from 1
}

service Store {
  // Where the ps has a token, a connection starts with these two.
  // The proof is HMAC-SHA256 of the challenge, keyed with the token.
  binary challenge() throws (1: Failure failure),
  void authenticate(1: required binary proof) throws (1: Failure failure),

  // These need no session.
  // Refuses any number but the ps's own PROTOCOL. A generated client need not call it.
  void check_protocol(1: required i32 protocol) throws (1: Failure failure),
  binary echo(1: binary payload) throws (1: Failure failure),
  Description describe() throws (1: Failure failure),
  Status get_global_status() throws (1: Failure failure),
  void stop() throws (1: Failure failure),
  // Also stops the ps. Call it until it is `done`.
  Stopped await_stop() throws (1: Failure failure),
  // Decides the `outcome` in summary.json. It does not stop the ps.
  void report_ending(1: required Ending ending, 2: string cause = "") throws (1: Failure failure),
  void stage(1: required Piece piece) throws (1: Failure failure),
  Piece fetch() throws (1: Failure failure),
  // True for the first caller, whose values are kept.
  bool initialize(1: required list<Tensor> layout, 2: required Blob blob) throws (1: Failure failure),

  // The caller makes up its session id, so that it outlives a restart of the ps.
  // The ps waits for a worker's goodbye, and keeps it for the summary. For `join`, a caller that names its
  // device is a worker.
  void join(1: required string session, 2: string name = "", 3: string device = "") throws (1: Failure failure),
  void join_as(1: required string session, 2: string name = "", 3: string device = "", 4: required bool is_worker)
      throws (1: Failure failure),
  JobState heartbeat(1: required string session, 2: Report report, 3: Spans spans) throws (1: Failure failure),
  void leave(1: required string session, 2: Report report, 3: Spans spans) throws (1: Failure failure),

  // Calls that wait do so for a second at most, then answer with what they have.
  Grant claim(1: required string session, 2: i32 want_leases = 1) throws (1: Failure failure),
  // In place of `claim` in a job of rounds, which sizes the leases itself.
  Grant claim_round(1: required string session, 2: required Pace pace, 3: bool want_leases = 1)
      throws (1: Failure failure),

  // Adds to the bytes that this connection's next `put_attachment` or `store_model` takes. They wait on the disk.
  void append(1: required string session, 2: required Piece piece, 3: required bool is_first)
      throws (1: Failure failure),
  // Bytes that go into the checkpoints of a job in rounds, such as an optimizer's slots.
  void put_attachment(1: required string session, 2: required string name) throws (1: Failure failure),
  Attachment attachment(1: required string session, 2: required string name) throws (1: Failure failure),

  // `upload` waits for the step that its gradient joins; `non_blocking_upload` does not.
  Receipt upload(1: required string session, 2: required Upload upload) throws (1: Failure failure),
  Receipt non_blocking_upload(1: required string session, 2: required Upload upload)
      throws (1: Failure failure),
  Receipt await_receipt(1: required string session) throws (1: Failure failure),

  Weights download(1: required string session, 2: required Download download)
      throws (1: Failure failure),
  Exchanged exchange(1: required string session, 2: required Upload upload, 3: required Download download)
      throws (1: Failure failure),

  // Park this on a second connection. It is answered just before the forecast
  // end of the step, or at once after `hurry`.
  Push non_blocking_download(1: required string session, 2: required Download download,
                             3: required Prefetch prefetch) throws (1: Failure failure),
  void hurry(1: required string session, 2: required i64 ticket) throws (1: Failure failure),
}
