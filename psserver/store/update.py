"""One upload, decoded and checked, so that applying it cannot fail."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.optim.carry import Rule
from psserver.tensors.layout import FLOATS, Array, Layout, Rows, Version, check_values
from psserver.wire.blobs import Lazy

SHARED = "shared by "  # before a stretch's name, among the tallies


class Encoded(NamedTuple):
    """An upload, or one shard's slice of it, as it came off the wire."""

    sections: list[idl.Section]
    data: Array
    rows: Rows


@dataclass
class Update:
    """Whoever applies this owns its arrays, and overwrites them."""

    sequence: int
    arrays: dict[int, Array]
    kind: int = idl.Kind.GRADIENT
    base: Version | None = None
    samples: int = 1
    steps: int = 1
    scale: float = 1.0
    loss: float | None = None
    lease: idl.Lease | None = None
    rows: Rows = field(default_factory=dict)
    round: list[idl.Lease] | None = None  # the trained range of each lease behind a delta for the next merge
    quantised: dict[int, Lazy] = field(default_factory=dict)  # more of that delta's tensors
    sparse: set[int] = field(default_factory=set)  # those of which only a few rows have moved
    counted: int | None = None  # the samples behind it, where its leases count batches
    tally: Mapping[str, str] | None = None  # a stretch's record by its name, and what it shares
    carried: dict[int, Rule] = field(default_factory=dict)
    encoded: list[Encoded] = field(default_factory=list)  # each shard's slice, for the log on the disk

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in self.arrays.values()) + sum(q.nbytes for q in self.quantised.values())

    @classmethod
    def checked(cls, upload: idl.Upload, arrays: dict[int, Array], layout: Layout, rows: Rows) -> "Update":
        if upload.round is not None and (upload.kind != idl.Kind.DELTA or upload.lease or rows):
            raise InputError("an upload for a round is a delta, with no `lease` and no `rows`")
        leases = upload.round if upload.lease is None else [upload.lease]
        if leases is not None and not 0 < len({each.id for each in leases}) == len(leases) <= limits.LEASES_IN_ROUNDS:
            raise InputError(f"an upload for a round names 1 to {limits.LEASES_IN_ROUNDS} leases, each once")
        samples = upload.samples if leases is None else sum(lease.stop - lease.start for lease in leases)
        for name, value, lowest, highest in (
            ("sequence", upload.sequence, 1, 1 << 62),
            ("samples", samples, 1, 1 << 32),
            ("steps", upload.steps, 1, 1 << 30),
            ("scale", upload.scale, -1e6, 1e6),
        ):
            if not lowest <= value <= highest:
                raise InputError(f"the upload's {name} is {value}, expected {lowest:,} to {highest:,}")
        if (tally := upload.tally) and not 0 <= tally.samples < 1 << 40:
            raise InputError(f"the upload's tally has {tally.samples} samples")
        carried = {each.tensor: Rule(each.rule, each.blend) for each in upload.carried or ()}
        for position, rule in carried.items():
            tensor, is_blend = layout.at(position), rule.kind == idl.Rule.BLEND
            if upload.kind != idl.Kind.DELTA or tensor.role == idl.Role.TRAINABLE or tensor.table:
                raise InputError(f"the upload's rule for {tensor.name!r} needs a delta, and state with no gradient")
            if not 0 < rule.blend <= 1 or (is_blend and tensor.dtype not in FLOATS):
                raise InputError(f"the upload's rule for {tensor.name!r} needs a blend in (0, 1], and floats to blend")
        if upload.lease is not None and upload.kind == idl.Kind.PARAMETERS:
            raise InputError("an upload of parameters cannot commit a lease")
        for position in rows.keys() - arrays.keys():
            raise InputError(f"the upload names rows of {layout[position].name!r}, but has no values for them")
        for position, values in arrays.items():
            check_values(layout[position], values, idl.Kind.PARAMETERS if position in carried else upload.kind)
        return cls(
            sequence=upload.sequence,
            arrays=arrays,
            kind=upload.kind,
            base=None if upload.base is None else Version.of(upload.base),
            samples=samples,
            steps=upload.steps,
            scale=upload.scale,
            loss=upload.loss if upload.loss is not None and math.isfinite(upload.loss) else None,
            lease=upload.lease,
            rows=rows,
            round=upload.round,
            counted=tally.samples if tally else None,
            tally=_entries_of(tally) if tally else None,
            carried=carried,
        )


def _entries_of(tally: idl.Tally) -> dict[str, str]:
    parts = {tally.stretch: tally.record, SHARED + tally.stretch: tally.shared}
    return {name: bytes(part).decode("latin-1") for name, part in parts.items() if part is not None}
