"""Learns a rating for each of a million items, with NumPy alone. Only the rows of each batch travel.

ps-daemon --cluster-spec 127.0.0.1:9090 --model none --optimizer adagrad --learning-rate 0.5 &
python numpy_loop.py 127.0.0.1:9090    # as many copies as you like
"""

import sys

import numpy as np

from psserver import Client

ITEMS, STEPS, BATCH = 1_000_000, 500, 256
random = np.random.default_rng()

with Client(sys.argv[1]) as client:
    client.initialize({"items": np.zeros(ITEMS, "float32"), "mean": np.float32(0)}, tables=["items"])
    for step in range(STEPS + 1):
        ids = random.zipf(1.5, BATCH) % ITEMS  # a few items are popular, and most are rare
        ratings = 3 + np.sin(ids)
        weights = client.download(rows={"items": ids})
        errors = weights["items"] + weights["mean"] - ratings
        client.non_blocking_upload({"items": errors, "mean": errors.mean()}, rows={"items": ids})
        if step % 100 == 0:
            print(f"step {step}: mean squared error {np.mean(errors**2):.4f}")
