import importlib
import importlib.util

from tests.pytorch.scripts import SCRIPTS, annealing, loops, state

__all__ = ["SCRIPTS", "annealing", "loops", "state"]

for module, package in (("modules", "lightning"), ("trainers", "transformers")):
    if importlib.util.find_spec(package):  # `make test-gpu` has PyTorch alone
        importlib.import_module(f"tests.pytorch.scripts.{module}")
