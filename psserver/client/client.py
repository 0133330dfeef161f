"""`Client`: checks a user's arrays and names, and hands them to a session."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

import idl
from psserver.client import prefetch as prefetching
from psserver.client.channel import Target
from psserver.client.session import Outgoing, Session
from psserver.client.snapshot import Snapshot
from psserver.client.status import Status
from psserver.errors import InputError, UploadRefused, first_line
from psserver.layout import Array, Layout, Tensor, Version
from psserver.spec import Source
from psserver.wire import codecs

_KINDS = {name.lower(): kind for kind, name in idl.Kind._VALUES_TO_NAMES.items()}

Values = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Receipt:
    version: Version  # the first that holds the upload


class Client:
    """A session with a ps. Threads may share one; its calls take effect in the order they are made.

    It reconnects by itself for `timeout` seconds, and an upload that it repeats is applied once.
    """

    def __init__(
        self,
        spec: Source,
        codec: str = "raw",
        prefetch: str = "off",
        *,
        name: str | None = None,
        timeout: float = 60.0,
        token: str | None = None,
        tls_ca: str | None = None,
    ) -> None:
        _check_choice("codec", codec, codecs.BY_NAME)
        _check_choice("prefetch", prefetch, prefetching.MODES)
        self._session = Session(Target.of(spec, timeout, token, tls_ca), codecs.BY_NAME[codec], name)
        self._session.main.run(lambda _: None)
        self._prefetcher = prefetching.Prefetcher(self._session, prefetch)
        self._base: Version | None = None  # of the last snapshot that the caller was given

    def initialize(self, weights: Values) -> bool:
        """Set the first weights. True for the first caller; later ones must name the same tensors."""
        arrays = {name: to_array(f"tensor {name!r}", values) for name, values in _items(weights)}
        layout = Layout(
            Tensor(name, a.shape, a.dtype.name, idl.Role.TRAINABLE if a.dtype.kind == "f" else idl.Role.FROZEN)
            for name, a in arrays.items()
        )
        return self._session.initialize(layout, list(arrays.values()))

    def download(self, keys: Iterable[str] | None = None) -> Snapshot:
        """The weights, or just the tensors in `keys`."""
        if keys is None:
            return self._handed_out(self._prefetcher.next())
        positions = self._positions(keys)
        self._session.drain()
        return self._handed_out(self._session.download(positions))

    def non_blocking_download(self, keys: Iterable[str] | None = None) -> Future[Snapshot]:
        """The weights as they are once the calls before this one are done."""
        positions = None if keys is None else self._positions(keys)
        return self._session.in_background(lambda: self._handed_out(self._session.download(positions)))

    def upload(
        self, values: Values, *, kind: str = "gradient", base: Version | None = None, samples: int = 1
    ) -> Receipt:
        """Send any subset of the tensors, and wait until they are applied.

        `base` is the version that a gradient or delta was computed from; by default, that of the last
        download. For `kind="parameters"` it is the version that must still be current; by default, any.
        """
        outgoing = self._outgoing(values, kind, base, samples, copy=False)
        self._session.drain()
        return self._upload(outgoing)

    def non_blocking_upload(
        self, values: Values, *, kind: str = "gradient", base: Version | None = None, samples: int = 1
    ) -> Future[Receipt]:
        """`upload` in the background. The values are copied, so the caller may reuse them."""
        outgoing = self._outgoing(values, kind, base, samples, copy=True)
        return self._session.in_background(lambda: self._upload(outgoing))

    def exchange(
        self, values: Values, *, kind: str = "gradient", base: Version | None = None, samples: int = 1
    ) -> Snapshot:
        """`upload` and `download` in one round trip."""
        outgoing = self._outgoing(values, kind, base, samples, copy=False)
        self._session.drain()
        receipt, snapshot = self._session.exchange(outgoing)
        if snapshot is None:
            raise _refused(receipt)
        return self._handed_out(snapshot)

    def get_global_status(self) -> Status:
        return Status.of(self._session.control.call("get_global_status"))

    def close(self) -> None:
        """Finish the background calls, and leave."""
        self._prefetcher.close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._prefetcher.close(finish=kind is not KeyboardInterrupt)

    def _upload(self, outgoing: Outgoing) -> Receipt:
        receipt = self._session.upload(outgoing)
        if receipt.outcome != idl.Outcome.APPLIED:
            raise _refused(receipt)
        return Receipt(Version.of(receipt.version))

    def _handed_out(self, snapshot: Snapshot) -> Snapshot:
        self._base = snapshot.version
        return snapshot

    def _positions(self, keys: Iterable[str]) -> list[int]:
        return sorted({self._session.layout.position(key) for key in ([keys] if isinstance(keys, str) else keys)})

    def _outgoing(self, values: Values, kind: str, base: Version | None, samples: int, *, copy: bool) -> Outgoing:
        _check_choice("kind", kind, _KINDS)
        if base is not None and not (isinstance(base, tuple | list) and len(base) == 2):
            raise InputError(f"base is {base!r}, expected a snapshot's version")
        layout, arrays = self._session.layout, {}
        for name, given in _items(values):
            position = layout.position(name)
            arrays[position] = _conform(layout[position], given, copy)
        default = None if kind == "parameters" else self._base
        return Outgoing(arrays, _KINDS[kind], default if base is None else Version(*base), samples)


def _refused(receipt: idl.Receipt) -> UploadRefused:
    return UploadRefused(f"the ps refused the upload: {receipt.reason}")


def _check_choice(what: str, value: str, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise InputError(f"{what} is {value!r}, expected one of {', '.join(choices)}")


def _items(values: Values) -> Iterable[tuple[str, ArrayLike]]:
    if not isinstance(values, Mapping) or not values:
        got = "an empty one" if isinstance(values, Mapping) else type(values).__name__
        raise InputError(f"expected a mapping of names to arrays, got {got}")
    return values.items()


def to_array(what: str, values: Any) -> Array:
    """In this machine's byte order."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {first_line(error)}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _conform(tensor: Tensor, values: ArrayLike, copy: bool) -> Array:
    array = to_array(f"tensor {tensor.name!r}", values)
    if array.shape != tensor.shape:
        raise InputError(f"tensor {tensor.name!r} has shape {array.shape}, expected {tensor.shape}")
    if array.dtype == tensor.dtype:
        return array.copy() if copy else array
    if not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
        raise InputError(f"tensor {tensor.name!r} has dtype {array.dtype}, expected {tensor.dtype}")
    with np.errstate(over="ignore"):  # what overflows is refused as Inf
        converted = array.astype(tensor.dtype, order="C")
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"tensor {tensor.name!r} has values that do not fit {tensor.dtype}")
    return converted
