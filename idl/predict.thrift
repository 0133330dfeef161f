// The Predict service: forecasts of workers' arrivals, and inference on the live weights.
// Multiplexed under the name "Predict", on the same port and connections as "Store".

include "store.thrift"

struct Arrival {
  1: required string worker,
  2: required double seconds,         // from now; 0 when it is overdue
  3: required double step_seconds,
  4: required double deviation_seconds,
}

// Little-endian values in C order. Store's `stage` and `fetch` carry further pieces.
struct Batch {
  1: required list<i64> shape,
  2: required string dtype,
  3: required store.Piece piece,
}

struct Answer {
  1: required store.Version version,
  2: required Batch outputs,
  3: required list<string> classes,   // the name of each output column
}

// One named tensor. The tensors of a call lie back to back in its piece.
struct Values {
  1: required string name,
  2: required list<i64> shape,
  3: required string datatype,        // as in the Open Inference Protocol: FP32, INT64, BYTES and so on
  4: required i64 size,               // bytes; each element of BYTES follows its length, a little-endian u32
}

struct Inferred {
  1: required store.Version version,
  2: required list<Values> outputs,
  3: required store.Piece piece,
  4: required list<string> classes,
}

service Predict {
  // Soonest first. A worker appears once one whole step of it has been seen.
  list<Arrival> forecast() throws (1: store.Failure failure),
  Answer predict(1: required Batch inputs) throws (1: store.Failure failure),
  // Also for several inputs or outputs, text, pictures' files and a table's columns.
  Inferred infer(1: required list<Values> inputs, 2: required store.Piece piece) throws (1: store.Failure failure),
}
