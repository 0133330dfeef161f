"""Time to the same loss: a cluster against the fastest machine alone under plain `model.fit`."""
