// The Fits service, through which copies of a script share each call of `fit`. Multiplexed under the name "Fits".
//
// The first call makes a plain store a job in rounds. One copy, the chief, runs the callbacks and opens each
// epoch; the epoch is over when all of its batches are merged. Leases count batches, from 0 in each epoch.

include "store.thrift"

struct Call {
  1: required i32 index,                        // among the script's calls, from 0
  2: required map<string, string> signature,    // what must be the same in every copy, by name
}

enum Part {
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

struct Standing {
  1: required Phase phase,
  2: required bool is_chief,
  3: i32 epoch = 0,
  4: optional binary state,       // for the chief: its last, as it gave it
  5: optional binary metrics,     // for the chief: the sum of the last epoch's tallies
  6: bool kept = 0,               // `fit_result` has weights that the chief asked to keep
  7: bool trained = 0,            // CLOSED after an epoch, and not before the first
  8: i64 batches = 0,             // in the last epoch if CLOSED, and otherwise in a whole one; 0 if that is unknown
}

struct Beginning {
  1: required string script,
  2: required string optimizer,
  3: required i32 first_epoch,
  4: required i32 epochs,         // the one after the last
  5: required i64 batches,        // in an epoch; 0 if that is unknown
  6: required double batch_size,  // the mean, for estimates
  7: optional list<i64> sample_shape,   // of a model with one input of numbers
}

struct Decision {
  1: required i32 epoch,          // as in the Standing that it answers
  2: required bool ends,          // the call; otherwise it opens `epoch`
  3: required binary state,
  4: required list<double> learning_rates,
  5: required map<string, double> scores,   // on the validation data
  6: required bool keep,          // the present weights, for `fit_result`
}

struct Result {
  1: required binary state,
  2: required store.Piece weights,   // raw and back to back
}

service Fits {
  // It waits, for a second at most, while the copy has nothing to do.
  Standing follow_fit(1: required string session, 2: required Call call, 3: required Part part)
      throws (1: store.Failure failure),
  Result fit_result(1: required string session, 2: required Call call) throws (1: store.Failure failure),
  // No further batch of this epoch is leased: the data has run out at `batches`, or a callback has stopped it.
  void cut_epoch(1: required string session, 2: required store.Epoch epoch, 3: i64 batches = 0)
      throws (1: store.Failure failure),

  // For the chief. After `begin_fit`, the ps starts again from a checkpoint of these weights.
  void begin_fit(1: required string session, 2: required Call call, 3: required Beginning beginning,
                 4: required list<store.Tensor> layout, 5: required store.Blob blob)
      throws (1: store.Failure failure),
  void decide_fit(1: required string session, 2: required Call call, 3: required Decision decision)
      throws (1: store.Failure failure),
  // A .keras file: the call's result, or else the model that the weights belong to.
  void store_model(1: required string session, 2: required bool is_result, 3: required store.Piece file)
      throws (1: store.Failure failure),
}
