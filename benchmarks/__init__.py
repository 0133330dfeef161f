"""Measurements behind docs/performance.md. Run one as `python -m benchmarks.NAME` from the checkout."""
