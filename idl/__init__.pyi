# Generated from the Thrift files by `make stubs`.
from dataclasses import dataclass
from typing import Any, ClassVar

PROTOCOL: int

class ErrorCode:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    INVALID: ClassVar[int]
    UNAUTHORIZED: ClassVar[int]
    NO_SESSION: ClassVar[int]
    NOT_READY: ClassVar[int]
    LIMIT: ClassVar[int]
    BUSY: ClassVar[int]
    INTERNAL: ClassVar[int]

@dataclass(kw_only=True)
class Failure(Exception):
    code: int
    message: str

@dataclass(kw_only=True)
class Version:
    generation: int
    step: int

class Role:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    TRAINABLE: ClassVar[int]
    AVERAGED: ClassVar[int]
    FROZEN: ClassVar[int]

@dataclass(kw_only=True)
class Tensor:
    name: str
    shape: list[int]
    dtype: str
    role: int = ...
    blend: float = ...
    table: bool = ...

@dataclass(kw_only=True)
class Rows:
    tensor: int
    ids: bytes | memoryview

@dataclass(kw_only=True)
class Piece:
    total: int
    offset: int = ...
    chunks: list[bytes | memoryview]
    checksum: int | None = ...

class Codec:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    RAW: ClassVar[int]
    LOSSLESS: ClassVar[int]
    BF16: ClassVar[int]
    INT8: ClassVar[int]
    TOPK: ClassVar[int]
    INT4: ClassVar[int]
    INT2: ClassVar[int]

@dataclass(kw_only=True)
class Section:
    tensor: int
    size: int
    codec: int = ...
    by_rows: bool | None = ...
    corrects: bool | None = ...
    dithered: bool | None = ...

@dataclass(kw_only=True)
class Blob:
    sections: list[Section]
    piece: Piece

@dataclass(kw_only=True)
class Lease:
    generation: int
    id: int
    start: int
    stop: int
    learning_rate: float
    delta_scale: float

class JobState:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    SERVING: ClassVar[int]
    TRAINING: ClassVar[int]
    FINISHED: ClassVar[int]
    EXPORTED: ClassVar[int]
    STOPPING: ClassVar[int]

@dataclass(kw_only=True)
class OwnData:
    owner: str
    batches: int
    digest: str = ...

@dataclass(kw_only=True)
class Epoch:
    call: int
    number: int
    steering: bytes | memoryview | None = ...
    own: OwnData | None = ...

@dataclass(kw_only=True)
class Tally:
    samples: int
    stretch: str
    record: bytes | memoryview
    shared: bytes | memoryview | None = ...

@dataclass(kw_only=True)
class Shared:
    stretch: str
    shared: bytes | memoryview

class Rule:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    BLEND: ClassVar[int]
    SUM: ClassVar[int]
    LATEST: ClassVar[int]
    MAX: ClassVar[int]
    MIN: ClassVar[int]

@dataclass(kw_only=True)
class Carry:
    tensor: int
    rule: int
    blend: float = ...

@dataclass(kw_only=True)
class Attachment:
    piece: Piece | None = ...
    is_coming: bool = ...

@dataclass(kw_only=True)
class Pace:
    batch_size: int
    step_seconds: float | None = ...
    exchange_seconds: float | None = ...
    codec: int | None = ...
    cpu_seconds: float = ...
    pause_seconds: float = ...
    epoch: Epoch | None = ...
    must_finish: bool = ...
    most_momentum: float = ...

@dataclass(kw_only=True)
class RoundPlan:
    version: Version
    seconds: float
    steps: int
    codec: int
    samples_applied: int
    workers: int
    steering: bytes | memoryview | None = ...
    keeps_slots: bool = ...
    slots_wanted: bool = ...
    has_trained: bool = ...
    finish: bool = ...
    own_start: int = ...
    own_sizes: list[int] | None = ...
    owner: int = ...
    shared: list[Shared] | None = ...

@dataclass(kw_only=True)
class Grant:
    state: int
    leases: list[Lease]
    plan: RoundPlan | None = ...

class Kind:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    GRADIENT: ClassVar[int]
    DELTA: ClassVar[int]
    PARAMETERS: ClassVar[int]

@dataclass(kw_only=True)
class Upload:
    sequence: int
    blob: Blob
    kind: int = ...
    base: Version | None = ...
    samples: int = ...
    steps: int = ...
    scale: float = ...
    loss: float | None = ...
    lease: Lease | None = ...
    want_leases: int = ...
    rows: list[Rows] | None = ...
    deposit: str | None = ...
    round: list[Lease] | None = ...
    tally: Tally | None = ...
    carried: list[Carry] | None = ...

class Outcome:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    APPLIED: ClassVar[int]
    GATHERED: ClassVar[int]
    REFUSED: ClassVar[int]

@dataclass(kw_only=True)
class Receipt:
    outcome: int
    version: Version
    reason: str = ...
    grant: Grant | None = ...

@dataclass(kw_only=True)
class Download:
    codec: int = ...
    have: Version | None = ...
    tensors: list[int] | None = ...
    rows: list[Rows] | None = ...
    by_rows: bool | None = ...
    digests: dict[int, str] | None = ...
    exact: bool | None = ...
    dithered: bool | None = ...

@dataclass(kw_only=True)
class Weights:
    version: Version
    blob: Blob
    ticket: int | None = ...

@dataclass(kw_only=True)
class Exchanged:
    receipt: Receipt
    weights: Weights | None = ...

@dataclass(kw_only=True)
class Prefetch:
    ticket: int
    step_seconds: float | None = ...
    transfer_seconds: float | None = ...

@dataclass(kw_only=True)
class Push:
    held_seconds: float
    weights: Weights | None = ...

@dataclass(kw_only=True)
class Description:
    layout: list[Tensor] | None = ...
    job: str
    shards: list[str] | None = ...

@dataclass(kw_only=True)
class Timing:
    count: int
    total: float
    hidden: float
    p50: float
    p99: float

@dataclass(kw_only=True)
class Processor:
    machine: str
    cores: int
    seconds: float

@dataclass(kw_only=True)
class Callback:
    name: str
    seconds: float
    stack: str

@dataclass(kw_only=True)
class Report:
    stopwatch: dict[str, Timing]
    prefetch_hits: int = ...
    prefetch_misses: int = ...
    pushes: int = ...
    wasted_bytes: int = ...
    planned_uploads: int = ...
    vocabularies: str | None = ...
    callback: Callback | None = ...
    processor: Processor | None = ...

@dataclass(kw_only=True)
class Spans:
    now: float
    spans: bytes | memoryview

@dataclass(kw_only=True)
class Totals:
    samples_applied: int = ...
    updates_applied: int = ...
    updates_refused: int = ...
    total_staleness: int = ...
    max_staleness: int = ...
    bytes_up: int = ...
    bytes_down: int = ...

@dataclass(kw_only=True)
class WorkerStatus:
    name: str
    device: str
    state: str
    totals: Totals
    report: Report | None = ...
    step: dict[str, float] | None = ...
    is_worker: bool | None = ...
    silent_seconds: float | None = ...
    recent_samples: int | None = ...

@dataclass(kw_only=True)
class ShardStatus:
    address: str
    bytes_up: int
    bytes_down: int

@dataclass(kw_only=True)
class Problem:
    kind: str
    reason: str

@dataclass(kw_only=True)
class Event:
    time: float
    text: str

class Ending:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    FINISHED: ClassVar[int]
    FAILED: ClassVar[int]
    DIVERGED: ClassVar[int]

@dataclass(kw_only=True)
class Stopped:
    done: bool
    failure: str | None = ...

@dataclass(kw_only=True)
class Status:
    version: Version
    state: int
    totals: Totals
    train_seconds: float
    workers: list[WorkerStatus]
    stopwatch: dict[str, Timing]
    samples_total: int | None = ...
    loss: float | None = ...
    checkpoint: Version | None = ...
    checkpoint_age: float | None = ...
    samples_per_second: float = ...
    service_seconds: float = ...
    staleness: list[int] | None = ...
    scores: dict[str, float] | None = ...
    shards: list[ShardStatus] | None = ...
    problems: list[Problem] | None = ...
    events: list[Event] | None = ...
    epoch: int | None = ...
    epochs: int | None = ...
    trainers: int | None = ...
    in_rounds: bool | None = ...
    script: str | None = ...
    call: int | None = ...

Store: Any

@dataclass(kw_only=True)
class Arrival:
    worker: str
    seconds: float
    step_seconds: float
    deviation_seconds: float

@dataclass(kw_only=True)
class Batch:
    shape: list[int]
    dtype: str
    piece: Piece

@dataclass(kw_only=True)
class Answer:
    version: Version
    outputs: Batch
    classes: list[str]

@dataclass(kw_only=True)
class Values:
    name: str
    shape: list[int]
    datatype: str
    size: int

@dataclass(kw_only=True)
class Inferred:
    version: Version
    outputs: list[Values]
    piece: Piece
    classes: list[str]

Predict: Any

@dataclass(kw_only=True)
class Collected:
    weights: Weights | None = ...

class Action:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    GATHER: ClassVar[int]
    APPLY: ClassVar[int]
    REPLACE: ClassVar[int]
    DROP: ClassVar[int]
    SEND: ClassVar[int]
    SEND_STATE: ClassVar[int]
    STOP: ClassVar[int]
    HOLD: ClassVar[int]
    MERGE: ClassVar[int]

@dataclass(kw_only=True)
class Entry:
    action: int
    deposit: str = ...
    rate: float = ...
    ticket: int = ...
    download: Download | None = ...
    slots: bool = ...
    momenta: list[float] | None = ...
    ceiling: float = ...

@dataclass(kw_only=True)
class Share:
    version: Version
    description: Description
    counts: list[int]
    state: Piece
    has_velocity: bool = ...

Shards: Any

@dataclass(kw_only=True)
class Call:
    index: int
    launch: str = ...
    is_remote: bool = ...

class WorkerRole:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    CHIEF: ClassVar[int]
    HELPER: ClassVar[int]
    EITHER: ClassVar[int]

class Phase:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    NEW: ClassVar[int]
    OPEN: ClassVar[int]
    CLOSED: ClassVar[int]
    OVER: ClassVar[int]

@dataclass(kw_only=True)
class FitStatus:
    phase: int
    is_chief: bool
    epoch: int = ...
    state: bytes | memoryview | None = ...
    tallies: list[bytes | memoryview] | None = ...
    kept: bool = ...
    batches: int = ...
    signature: dict[str, str] | None = ...
    is_checked: bool = ...
    was_finished: bool = ...
    copies: int = ...
    applied: int = ...
    attachments: list[str] | None = ...
    layout: list[Tensor] | None = ...
    has_remote: bool = ...

@dataclass(kw_only=True)
class FitConfig:
    script: str
    optimizer: str
    first_epoch: int
    epochs: int
    batches: int
    batch_size: float
    sample_shape: list[int] | None = ...
    owners: int = ...

@dataclass(kw_only=True)
class Decision:
    epoch: int
    ends: bool
    state: bytes | memoryview
    scores: dict[str, float]
    keep: bool
    attachments: list[str]
    diverged: bool = ...
    cause: str | None = ...
    result_epoch: int | None = ...
    batches: int | None = ...
    generation: int | None = ...

@dataclass(kw_only=True)
class Start:
    id: str
    signature: dict[str, str]
    config: FitConfig
    decision: Decision
    continues: bool

@dataclass(kw_only=True)
class Result:
    state: bytes | memoryview
    weights: Blob
    layout: list[Tensor]

class Attending:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    ENTER: ClassVar[int]
    LEAVE: ClassVar[int]
    AWAIT_OTHERS: ClassVar[int]

@dataclass(kw_only=True)
class Attendance:
    is_present: bool
    tallies: list[bytes | memoryview] | None = ...
    others: int

@dataclass(kw_only=True)
class Scored:
    digest: str
    batches: int
    wanted: int
    start: int | None = ...
    record: bytes | memoryview = ...
    patience: float = ...

@dataclass(kw_only=True)
class Scoring:
    start: int = ...
    stop: int = ...
    is_over: bool = ...
    records: list[bytes | memoryview] | None = ...

class ModelFile:
    _VALUES_TO_NAMES: ClassVar[dict[int, str]]
    KERAS: ClassVar[int]
    TEMPLATE: ClassVar[int]
    SAFETENSORS: ClassVar[int]

@dataclass(kw_only=True)
class Excerpt:
    start: int = ...
    size: int
    digest: str | None = ...
    slots_start: int | None = ...

Fits: Any
