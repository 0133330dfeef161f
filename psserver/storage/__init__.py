"""A job's folder, local or remote, and the checkpoints in it."""
