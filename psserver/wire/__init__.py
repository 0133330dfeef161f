"""Frames on a socket, checked messages, and blob codecs. Both ends use this code."""
