"""The arithmetic of an update: optimizers and learning-rate schedules."""
