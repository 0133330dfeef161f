"""`psctl`. Only `bench`, `export` and `evaluate` import TensorFlow."""
