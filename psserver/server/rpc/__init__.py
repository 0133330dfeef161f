"""Connections and calls, whatever the service."""
