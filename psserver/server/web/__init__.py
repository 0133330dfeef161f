"""The HTTP port: the page, metrics and health, and the two protocols for inference."""
