"""What the Store service puts on the queue for the Predict service. Times are the ps's, in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Joined:
    session: str
    name: str


@dataclass(frozen=True)
class Uploaded:
    session: str
    at: float


@dataclass(frozen=True)
class StepBegan:
    """A worker took its weights and parked a call for the next ones."""

    session: str
    at: float
    ticket: int
    step_seconds: float | None
    transfer_seconds: float | None


@dataclass(frozen=True)
class Left:
    session: str


Event = Joined | Uploaded | StepBegan | Left
