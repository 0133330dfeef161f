"""What the harness imports once, before it forks."""

import gc
import importlib
import os

gc.disable()
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
for name in ("psserver.torch.loop", "psserver.launch.script", "psserver.server.command", "tests.pytorch.scripts.all"):
    importlib.import_module(name)
importlib.import_module("torch._dynamo")  # which the first optimizer would import
gc.freeze()  # or each fork's collector would copy and scan all of that
gc.enable()
