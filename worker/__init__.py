"""worker-daemon: trains a Keras model on the data that a ps leases to it."""
