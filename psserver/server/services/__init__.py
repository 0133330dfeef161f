"""The handlers of the Store and Predict services, and of HTTP."""
