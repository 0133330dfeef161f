"""One upload, decoded and checked, so that applying it cannot fail."""

import math
from dataclasses import dataclass

import idl
from psserver.errors import InputError
from psserver.layout import Array, Layout, Version, check_values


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

    @classmethod
    def checked(cls, upload: idl.Upload, arrays: dict[int, Array], layout: Layout) -> "Update":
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
        )
