"""One upload, decoded and checked, so that applying it cannot fail."""

import math
from dataclasses import dataclass, field

import idl
from psserver.errors import InputError
from psserver.tensors.layout import Array, Layout, Rows, Version, check_values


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

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @classmethod
    def checked(cls, upload: idl.Upload, arrays: dict[int, Array], layout: Layout, rows: Rows) -> "Update":
        samples = upload.samples if upload.lease is None else upload.lease.stop - upload.lease.start
        for name, value, lowest, highest in (
            ("sequence", upload.sequence, 1, 1 << 62),
            ("samples", samples, 1, 1 << 32),
            ("steps", upload.steps, 1, 1 << 30),
            ("scale", upload.scale, -1e6, 1e6),
        ):
            if not lowest <= value <= highest:
                raise InputError(f"the upload's {name} is {value}, expected {lowest:,} to {highest:,}")
        if upload.lease is not None and upload.kind == idl.Kind.PARAMETERS:
            raise InputError("an upload of parameters cannot commit a lease")
        for position in rows.keys() - arrays.keys():
            raise InputError(f"the upload names rows of {layout[position].name!r}, but has no values for them")
        for position, values in arrays.items():
            check_values(layout[position], values, upload.kind)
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
        )
