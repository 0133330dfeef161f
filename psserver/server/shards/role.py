"""A ps's part in holding the weights. `Sole`, `Leader` and `Follower` are the three; daemon.py chooses one."""

from typing import Protocol


class Role(Protocol):
    """It also answers the calls of the Shards service that it has methods for."""

    elsewhere: str  # the answer to a call that this ps does not serve

    def run(self) -> Exception | None:
        """Works in the background. Returning ends the ps, with this failure if there is one."""

    def stop(self, *, signalled: bool) -> None:
        """Does what the other shards need before this one ends."""
