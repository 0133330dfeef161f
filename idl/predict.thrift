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

service Predict {
  // Soonest first. A worker appears once one whole step of it has been seen.
  list<Arrival> forecast() throws (1: store.Failure failure),
  Answer predict(1: required Batch inputs) throws (1: store.Failure failure),
}
