"""Small data sets and model files that tests write for themselves."""

import gzip
import struct

import numpy as np


def write_idx(path, values):
    data = struct.pack(f"!HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)


def stripes(count, seed):
    """8 by 8 images in which the label is the bright row."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 4
    images = random.integers(0, 64, (count, 8, 8))
    images[np.arange(count), 2 * labels] += 150
    return images.astype("u1"), labels.astype("u1")


def idx_folder(folder, count=200, seed=0, suffix=".gz"):
    folder.mkdir(exist_ok=True)
    for prefix, (images, labels) in (("train", stripes(count, seed)), ("t10k", stripes(80, seed + 1))):
        write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    return folder
