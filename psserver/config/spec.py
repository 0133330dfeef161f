"""The cluster spec: where the ps is, how to be let in, and optionally the job."""

import codecs
import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from psserver import limits
from psserver.config.flags import JobFlags, unknown_key
from psserver.errors import InputError, first_line

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\[\]]+))(?::(?P<port>[^:/]*))?")
_HOST = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_COMMENT_LINE = re.compile(r"^[ \t]*//.*$", re.MULTILINE)
_PASTED_SPACES = re.compile(r"(?<=[:-])\xa0|^[ \xa0]+", re.MULTILINE)  # a web page's, which YAML takes for letters
_TOP_KEYS = ("ps", "worker", "job", "token_file", "tls_ca")
_SYNONYMS = {"cn": "worker", "workers": "worker"}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class ClusterSpec:
    ps: tuple[Address, ...]
    workers: tuple[Address, ...] = ()
    job: JobFlags = field(default_factory=JobFlags)
    token_file: str | None = None
    tls_ca: str | None = None

    @classmethod
    def load(cls, source: "Source") -> "ClusterSpec":
        """Reads a spec from a JSON or YAML file, or from `host:port`."""
        if isinstance(source, ClusterSpec):
            return source
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a cluster spec is a file or host:port, not {type(source).__name__}")
        text = os.fspath(source)
        try:
            if ":" in text and "/" not in text and not os.path.exists(text):  # noqa: PTH110 (never raises)
                return cls((parse_address(text),))
            path = Path(text).expanduser()
            return _from_document(_parse(_decode(read_at_most(path, limits.SPEC_BYTES))), path.parent)
        except OSError as error:
            raise InputError(f"cluster spec {text}: {first_line(error)}; give a file or host:port") from None
        except InputError as error:
            raise InputError(f"cluster spec {text}: {error}") from None


Source = str | os.PathLike[str] | ClusterSpec


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written, so that a repeated key is noticed."""


class _Loader(yaml.BaseLoader):
    """Keeps every scalar as text: YAML 1.1 would read `off` as false and `010` as 8."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > limits.SPEC_VALUES:
            raise InputError(f"it has over {limits.SPEC_VALUES:,} values, once its aliases are expanded")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return _Pairs((self.construct_object(key), self.construct_object(value)) for key, value in node.value)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    if id(node) not in known:
        children = node if isinstance(node, tuple) else () if isinstance(node.value, str) else node.value
        known[id(node)] = limits.SPEC_VALUES  # for one that holds itself
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)] + (
        0 if isinstance(node, tuple) or not isinstance(node.value, str) else len(node.value) // 64
    )


def read_at_most(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(size + 1)) > size:
            raise OSError(f"it has over {size:,} bytes")
    return data


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def _parse(text: str) -> Any:
    text = _COMMENT_LINE.sub("", _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text))
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError):
        pass
    try:
        # JSON with comments or trailing commas is YAML too, once its tabs are gone.
        return yaml.load(text.replace("\t", " ") if text.lstrip().startswith("{") else text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise InputError(f"{where} is neither JSON nor YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is neither JSON nor YAML ({first_line(error)})") from None


def _mapping(pairs: Any, what: str, synonyms: dict[str, str]) -> dict[str, Any]:
    if not isinstance(pairs, _Pairs):
        raise InputError(f"{what} must be a mapping of keys to values")
    result = {}
    for written, value in pairs:
        key = str(written).strip().lower().lstrip("-").replace("-", "_")
        key = synonyms.get(key, key)
        if key in result:
            raise InputError(f"{what} gives {key!r} twice")
        result[key] = value
    return result


def _check_keys(mapping: dict[str, Any], known: tuple[str, ...]) -> None:
    if unknown := [unknown_key(key, known) for key in mapping if key not in known]:
        raise InputError("; ".join(unknown[:3]))


def _from_document(document: Any, folder: Path) -> ClusterSpec:
    if isinstance(document, str) and _ADDRESS.fullmatch(document):
        return ClusterSpec((parse_address(document),))
    top = _mapping(_Pairs() if document is None else document, "the file", _SYNONYMS)
    _check_keys(top, _TOP_KEYS)
    ps = parse_addresses(top.get("ps"), "ps")
    if not ps:
        raise InputError('it names no ps; the least is {"ps": ["127.0.0.1:9090"]}')
    if repeated := dict.fromkeys(str(address) for index, address in enumerate(ps) if address in ps[:index]):
        raise InputError(f"it lists {', '.join(repeated)} twice under ps; each needs an address of its own")
    job = JobFlags.from_mapping(_mapping(top.get("job") or _Pairs(), "job", {})).anchored(folder)
    token_file, tls_ca = (_file(top[key], key, folder) if key in top else None for key in ("token_file", "tls_ca"))
    return ClusterSpec(ps, parse_addresses(top.get("worker"), "worker"), job, token_file, tls_ca)


def _file(name: Any, key: str, folder: Path) -> str:
    """Resolves a file's name beside the spec. To pass over an empty one would turn off the guard that it asks for."""
    if not isinstance(name, str) or not name.strip():
        fault = "not one file's name" if name and not isinstance(name, str) else "empty"
        raise InputError(f"{key} is {fault}; name a file, or remove the key")
    return str((folder / Path(name.strip()).expanduser()).absolute())


def parse_addresses(entries: Any, role: str) -> tuple[Address, ...]:
    if entries is None:
        return ()
    addresses = []
    for index, entry in enumerate(entries if type(entries) is list else [entries]):
        try:
            addresses.append(parse_address(entry, needs_port=role == "ps"))
        except InputError as error:
            raise InputError(f"{role} {index}: {error}") from None
    return tuple(addresses)


def parse_address(entry: Any, *, needs_port: bool = True) -> Address:
    if isinstance(entry, _Pairs):
        fields = _mapping(entry, "the entry", {"host": "ip"})
        _check_keys(fields, ("ip", "port"))
        host, port = str(fields.get("ip") or "").strip().strip("[]"), fields.get("port")
    elif isinstance(entry, str) and (match := _ADDRESS.fullmatch(entry.strip())):
        host, port = match["ipv6"] or match["host"], match["port"]
    else:
        raise InputError(f"{entry!r} is not host:port (an IPv6 address is written [::1]:9090)")
    if not _is_host(host):
        raise InputError(f"{host!r} is not a host name or an IP address")
    if port is None and not needs_port:
        return Address(host, 0)
    if port is None:
        raise InputError(f"{host} has no port")
    if not re.fullmatch(r"\s*[0-9]{1,5}(\.0)?\s*", str(port)) or not needs_port <= float(port) <= 65535:
        raise InputError(f"port {port!r} is not a number from 1 to 65535")
    return Address(host, int(float(port)))


def _is_host(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(_HOST.fullmatch(host)) and not host.replace(".", "").isdigit()
    return True
