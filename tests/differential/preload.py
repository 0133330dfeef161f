"""What the harness imports once, before it forks."""

import importlib.util
import os

from psserver.collector import uncollected

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
with uncollected():
    for name in ("keras", "psserver.keras.fitting.entry", "psserver.launch.script", "psserver.server.command"):
        importlib.import_module(name)
    for name in filter(importlib.util.find_spec, ("tests.differential.scripts.all", "tensorflow", "h5py")):
        importlib.import_module(name)
