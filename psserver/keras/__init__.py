"""The Keras side. Call `runtime.start` before importing any other module here."""
