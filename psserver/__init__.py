"""A parameter server for Keras models on a few machines.

The public API is these names, `fit`, `is_chief` and `ParameterServer` in `psserver.keras`, and `psserver.spark`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psserver.client.client import Client
    from psserver.client.predict import PredictClient
    from psserver.config.script import rank, world_size
    from psserver.config.spec import ClusterSpec
    from psserver.errors import PSError, UploadRefused

__all__ = ["Client", "ClusterSpec", "PSError", "PredictClient", "UploadRefused", "rank", "world_size"]

_HOMES = {
    "Client": "client.client",
    "ClusterSpec": "config.spec",
    "PSError": "errors",
    "PredictClient": "client.predict",
    "UploadRefused": "errors",
    "rank": "config.script",
    "world_size": "config.script",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        """On first use, so that a command can set up Ctrl-C before NumPy is imported."""
        if name not in _HOMES:
            raise AttributeError(f"module 'psserver' has no attribute {name!r}")
        return getattr(importlib.import_module(f"psserver.{_HOMES[name]}"), name)
