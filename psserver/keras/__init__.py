"""The Keras side. `ParameterServer` is public; the daemons call `runtime.start` before importing the rest."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psserver.keras.callback import ParameterServer

__all__ = ["ParameterServer"]


def __getattr__(name: str) -> Any:
    """Keras takes seconds to import, and `runtime` has to come before it."""
    if name != "ParameterServer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from psserver.keras.callback import ParameterServer

    return ParameterServer
