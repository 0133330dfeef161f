"""Thrift structs to and from the lists and dicts that JSON can hold."""

from typing import Any, TypeVar

from thriftpy2.thrift import TType

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if hasattr(value, "thrift_spec"):
        value = vars(value)
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return value


def from_plain(cls: type[T], plain: dict[str, Any]) -> T:
    fields = {}
    for kind, name, *detail, _ in vars(cls)["thrift_spec"].values():
        if plain.get(name) is not None:
            fields[name] = _convert((kind, detail[0] if detail else None), plain[name])
    return cls(**fields)


def _convert(spec: Any, plain: Any) -> Any:
    kind, detail = spec if isinstance(spec, tuple) else (spec, None)
    if kind == TType.STRUCT:
        return from_plain(detail, plain)
    if kind == TType.LIST:
        return [_convert(detail, item) for item in plain]
    if kind == TType.MAP:
        return {key: _convert(detail[1], item) for key, item in plain.items()}
    return plain
