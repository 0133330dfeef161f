"""Arrival forecasts, push timing and batched inference. Clock, weights and model are injected."""
