"""Runs the script that its argument names, or a MODULE:FUNCTION, and leaves its figures in the current folder."""

import pickle
import pkgutil
import sys
from pathlib import Path

if sys.argv[1].startswith("torch "):
    from tests.pytorch.scripts import seed
    from tests.pytorch.scripts.all import SCRIPTS
else:
    from keras.utils import set_random_seed as seed

    from tests.differential.scripts.all import SCRIPTS

seed(0)
name = sys.argv[1].removeprefix("torch ")
Path(".figures").write_bytes(pickle.dumps((SCRIPTS[name].run if name in SCRIPTS else pkgutil.resolve_name(name))()))
