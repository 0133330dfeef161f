"""`psctl`. Only `bench` imports TensorFlow."""
