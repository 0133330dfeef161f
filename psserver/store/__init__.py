"""The pure core of a ps: no sockets, gevent, TensorFlow or wall clock."""
