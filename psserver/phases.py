"""The phases that a stopwatch times, in the order of its table."""

PHASES = ("data", "compute", "encode", "upload", "download", "decode", "apply", "wait")
