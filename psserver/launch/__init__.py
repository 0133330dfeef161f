"""Places the two daemons, and starts them again when they crash."""
