"""A reader for each file format. Each has `recognises`, `read` and `inputs`."""
