"""A reader for each file format. Each has `recognises`, `read` and `inputs`; tables and images have `open_set` too."""
