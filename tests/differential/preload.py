"""What the harness imports once, before it forks."""

import gc
import importlib.util
import os

gc.disable()
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
for name in ("keras", "psserver.keras.fitting.entry", "psserver.launch.script", "psserver.server.command"):
    importlib.import_module(name)
for name in filter(importlib.util.find_spec, ("tests.differential.scripts.all", "tensorflow", "h5py")):
    importlib.import_module(name)
gc.freeze()  # or each fork's collector would copy and scan all of that
gc.enable()
