"""What the harness imports once, before it forks."""

import importlib
import os

from psserver.collector import uncollected

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
with uncollected():
    for name in (
        "psserver.torch.loop",
        "psserver.launch.script",
        "psserver.server.command",
        "tests.pytorch.scripts.all",
    ):
        importlib.import_module(name)
    importlib.import_module("torch._dynamo")  # which the first optimizer would import
