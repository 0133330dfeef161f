"""A ps's part in holding the weights: alone, as ps 0 of several, or as another shard."""
