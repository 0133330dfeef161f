// The Fits service, through which copies of a script share each call of `fit`. Multiplexed under the name "Fits".
//
// The first call makes a plain store a job in rounds. One copy, the chief, runs the callbacks and opens each
// epoch; the epoch is over when all of its batches are merged. Leases count batches, from 0 in each epoch.

include "store.thrift"

struct Call {
  1: required i32 index,          // among the script's calls, from 0
  3: string launch = "",          // the same in all copies of one `psctl run`; empty without a launcher
  4: bool is_remote = 0,          // this copy may not see the chief's files
}

enum WorkerRole {
  CHIEF = 1,
  HELPER = 2,
  EITHER = 3,        // started by hand: the chief while there is no other
}

enum Phase {
  NEW = 1,           // the chief has yet to begin this call
  OPEN = 2,          // `epoch` has batches to train on
  CLOSED = 3,        // the chief has yet to open `epoch`, or to end the call
  OVER = 4,
}

struct FitStatus {
  1: required Phase phase,
  2: required bool is_chief,
  3: i32 epoch = 0,
  4: optional binary state,       // the chief's last, as it gave it
  5: optional list<binary> tallies,   // for the chief: the records of the epoch that is CLOSED
  6: bool kept = 0,               // `fit_result` has weights that the chief asked to keep
  8: i64 batches = 0,             // in the last epoch if CLOSED, and otherwise in a whole one; 0 if that is unknown
  9: optional map<string, string> signature,   // of the call that the ps has; the copies compare it
  10: bool is_checked = 0,        // this launch's chief has begun or adopted the call
  11: bool was_finished = 0,      // the script had run to its end when this ps started
  12: i32 copies = 1,             // that are here
  13: i64 applied = 0,            // batches of the open epoch
  14: optional list<string> attachments,   // those that the ps has
  15: optional list<store.Tensor> layout,  // if OPEN or CLOSED
  16: bool has_remote = 0,        // a copy that is here may not see the chief's files
}

struct FitConfig {
  1: required string script,
  2: required string optimizer,
  3: required i32 first_epoch,
  4: required i32 epochs,         // the one after the last
  5: required i64 batches,        // in an epoch; 0 if that is unknown
  6: required double batch_size,  // the mean, for estimates
  7: optional list<i64> sample_shape,   // of a model with one input of numbers
  8: i32 owners = 0,              // the copies, if each has its own data
}

struct Decision {
  1: required i32 epoch,          // as in the FitStatus that it answers
  2: required bool ends,          // the call; otherwise it opens `epoch`
  3: required binary state,
  5: required map<string, double> scores,   // on the validation data
  6: required bool keep,          // the present weights, for `fit_result`
  7: required list<string> attachments,     // that the state refers to; the others go, but for the optimizer's
  8: bool diverged = 0,           // the weights are not finite, so `epoch` needs no training
  9: optional string cause,       // of an early end
  10: optional i32 result_epoch,  // from 1: the one whose weights the call ends with
  11: optional i64 batches,       // in this epoch and the later ones, if that has changed
  12: optional i64 generation,    // of the ps that has the chief's edit of the weights; any other ignores the decision
}

// Begins a call, or goes on with one under another layout or for more epochs.
struct Start {
  1: required string id,          // new for each, so that a repeated one is known
  2: required map<string, string> signature,
  3: required FitConfig config,
  4: required Decision decision,
  5: required bool continues,
}

struct Result {
  1: required binary state,
  2: required store.Blob weights,    // raw; those whose digest the caller has are left out
  3: required list<store.Tensor> layout,
}

enum Attending {
  ENTER = 1,         // an OPEN epoch
  LEAVE = 2,         // with its merged weights
  AWAIT_OTHERS = 3,  // it waits, for a second at most, until they have left
}

struct Attendance {
  1: required bool is_present,    // the epoch is the one that is OPEN or CLOSED
  2: optional list<binary> tallies,   // on leaving one that is CLOSED
  3: required i32 others,         // that are alive, and have entered but not left
}

// A copy's report on the validation of a CLOSED epoch, and its claim of more batches.
struct Scored {
  1: required string digest,      // of the weights and the data; only copies that have the chief's take part
  2: required i64 batches,        // of the whole validation
  3: required i64 wanted,
  4: optional i64 start,          // of the range that it has just scored
  5: binary record = "",          // of all that it has scored
  6: double patience = 0.0,       // seconds after which the chief, having nothing left, takes the others' ranges
}

// An empty range means "ask again".
struct Scoring {
  1: i64 start = 0,
  2: i64 stop = 0,
  3: bool is_over = 0,            // for this copy
  4: optional list<binary> records,   // for the chief, once each batch is in one of them
}

enum ModelFile {
  KERAS = 1,         // the call's result
  TEMPLATE = 2,      // the Keras model that the weights belong to
  SAFETENSORS = 3,   // the result of a PyTorch loop
}

// Bytes that are named in place of being sent: those of a tensor that the ps has, or of its optimizer's slots.
struct Excerpt {
  1: i64 start = 0,             // in the file
  2: required i64 size,
  3: optional string digest,    // XXH3-64. Without it, they are zeros.
  4: optional i64 slots_start,  // in the attachment that holds the slots
}

service Fits {
  // It waits, for a second at most, while the copy has nothing to do.
  FitStatus follow_fit(1: required string session, 2: required Call call, 3: required WorkerRole role)
      throws (1: store.Failure failure),
  // `digests` are the XXH3-64 of the caller's tensors, as text.
  Result fit_result(1: required string session, 2: required Call call, 3: required list<string> digests)
      throws (1: store.Failure failure),
  store.Attachment result_attachment(1: required string session, 2: required Call call, 3: required string name)
      throws (1: store.Failure failure),
  // No further batch of this epoch is leased: the data has run out at `batches`, or training has stopped or diverged.
  void cut_epoch(1: required string session, 2: required store.Epoch epoch, 3: i64 batches = 0)
      throws (1: store.Failure failure),

  // Keeps an epoch's merged weights with the ps until each copy that took part has them.
  Attendance attend_epoch(1: required string session, 2: required store.Epoch epoch, 3: required Attending step)
      throws (1: store.Failure failure),
  // It waits, for a second at most, while the copy has nothing to score.
  Scoring score_epoch(1: required string session, 2: required store.Epoch epoch, 3: required Scored scored)
      throws (1: store.Failure failure),

  // For the chief. `begin_fit` replaces the run, and first moves aside what the job has of this call or a later one.
  void begin_fit(1: required string session, 2: required Call call, 3: required Start start,
                 4: required list<store.Tensor> layout, 5: required store.Blob blob,
                 6: required map<i32, string> held)  // the digests of the tensors that the blob leaves out
      throws (1: store.Failure failure),
  // Takes the call that the ps has as the script's own. If it is unfinished, it gets these epochs and batches.
  void adopt_fit(1: required string session, 2: required Call call, 3: required map<string, string> signature,
                 4: required FitConfig config) throws (1: store.Failure failure),
  // Keeps these tensors as attachments until the decision, for a chief that must make its edit of them again.
  // It gives the version that the edit is to replace, or a generation of 0 if no decision on `epoch` is due.
  store.Version begin_edit(1: required string session, 2: required Call call, 3: required i32 epoch,
                           4: required list<i32> tensors) throws (1: store.Failure failure),
  void decide_fit(1: required string session, 2: required Call call, 3: required Decision decision)
      throws (1: store.Failure failure),
  // Says which of these the ps has, so that they need not travel.
  list<bool> has_excerpts(1: required string session, 2: required list<Excerpt> excerpts)
      throws (1: store.Failure failure),
  // Takes what was appended: the file without its excerpts. False if the ps no longer has one of those.
  bool store_model(1: required string session, 2: required ModelFile kind, 3: required list<Excerpt> excerpts)
      throws (1: store.Failure failure),
}
