"""Data readers. The ps, the workers and `psctl` all use them; none imports TensorFlow."""
