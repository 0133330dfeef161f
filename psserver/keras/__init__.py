"""The Keras side. `fit`, `is_chief` and `ParameterServer` are public.

Keras takes seconds to import and fixes its backend as it does, so nothing here imports it before it is used.
"""

from typing import TYPE_CHECKING, Any

from psserver.config import script
from psserver.config.spec import Source

if TYPE_CHECKING:
    from psserver.keras.callback import ParameterServer

__all__ = ["ParameterServer", "fit", "is_chief"]


def fit(model: Any, /, *arguments: Any, cluster: Source | None = None, own_data: bool = False, **keywords: Any) -> Any:
    """Does what `model.fit(...)` does, shared with the other copies of this script.

    The cluster is `cluster`, or else that of `psctl run`. With neither, this is `model.fit`.
    With `own_data`, this copy's data is its own, and an epoch is one pass over that of all copies.
    """
    if cluster is None and script.placement() is None:
        return model.fit(*arguments, **keywords)
    from psserver.keras.fitting import entry

    return entry.fit(model, lambda: entry.worker_for(cluster), *arguments, own_data=own_data, **keywords)


def is_chief() -> bool:
    """Says whether this is the one copy that runs the callbacks, and that should write the script's files."""
    if (placed := script.placement()) is not None:
        return placed.number == 0
    from psserver.client import fits

    return (worker := fits.latest_worker()) is None or worker.is_chief


def __getattr__(name: str) -> Any:
    if name != "ParameterServer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from psserver.keras.callback import ParameterServer

    return ParameterServer
