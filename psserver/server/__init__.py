"""ps-daemon: the Store and Predict services on one gevent hub, which is never monkey-patched."""
