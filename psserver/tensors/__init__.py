"""What the weights are: their layout, their slices on shards, and the buffers that hold them."""
