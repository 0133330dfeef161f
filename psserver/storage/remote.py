"""Stores that are named by a URL, through fsspec."""

import contextlib
import glob
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from psserver.errors import InputError, PSError, first_line

_PASSWORD = re.compile(r"[^/]*//[^/@]*:[^/@]*@")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "http": "aiohttp", "https": "aiohttp", "gs": "gcsfs"}
_AT_ONCE = 32  # files on their way
_SILENCE_SECONDS = 120


def is_url(name: str | None) -> bool:
    return "://" in (name or "")


def open_store(url: str) -> tuple[Any, str]:
    """The file system, and the URL's path in it."""
    import fsspec

    scheme = url.partition("://")[0]
    if _PASSWORD.match(url):
        # The URL goes into logs, checkpoints and the job's description.
        raise InputError(f"the {scheme}:// URL holds a password; give credentials in the environment instead")
    if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise InputError(f"{url}: fsspec knows no store called {scheme}")
    with _reading(url):
        try:
            options = _web_options() if scheme in ("http", "https") else {}
            store, path = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **options)
        except ImportError as error:
            remedy = f"pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else first_line(error)
            raise InputError(f"{scheme}:// needs a driver: {remedy}") from None
    return store, path.rstrip("/")


def _web_options() -> dict[str, Any]:
    """Left alone, aiohttp ends any download after five minutes, and ignores the proxy's variables."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}}


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Each driver has exceptions of its own."""
    try:
        yield
    except (OSError, PSError, MemoryError):
        raise
    except Exception as error:
        raise OSError(first_line(error)) from None


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        with as_os_error():
            yield
    except FileNotFoundError:
        raise InputError(f"there is nothing at {url}") from None
    except OSError as error:
        raise InputError(f"cannot reach {url}: {first_line(error)}") from None


@contextlib.contextmanager
def local_copy(source: str) -> Iterator[str]:
    """A path with the files that `source` names, for as long as the block runs. A local path is itself."""
    if not is_url(source):
        yield source
        return
    store, path = open_store(source)
    with tempfile.TemporaryDirectory(prefix="psserver-") as temporary:
        with _reading(source):
            below, found = _listing(store, path, web=source.startswith("http"))
            for relative in found.values():
                if ".." in Path(relative).parts:
                    raise InputError(f"{source} holds the name {relative!r}, which leads out of it")
                Path(temporary, relative).parent.mkdir(parents=True, exist_ok=True)
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(lambda name: store.get_file(name, str(Path(temporary, found[name]))), found))
        try:
            yield str(Path(temporary, below))
        except InputError as error:
            origin = source[: source.rfind(below)].rstrip("/") if below in source else source
            raise InputError(str(error).replace(temporary, origin)) from None


def _listing(store: Any, path: str, *, web: bool) -> tuple[str, dict[str, str]]:
    """What the copy is called in its folder, and where in that folder each remote file goes."""
    if web:
        name = Path(urlsplit(path).path).name or "download"
        return name, {path: name}
    parts = path.split("/")
    fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    root = "/".join(parts[:fixed])
    matches = store.glob(path) if glob.has_magic(path) else [path]
    names = [
        name
        for match in matches
        for name in ([match] if store.isfile(match) else store.find(match))
        if not name.endswith("/")
    ]
    if not names:
        raise FileNotFoundError(path)
    return "/".join(parts[fixed:]), {name: name.removeprefix(root).lstrip("/") for name in names}
