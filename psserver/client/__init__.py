"""The client side: NumPy in and out, on plain sockets and threads."""
