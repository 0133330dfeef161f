"""Whether a call of `fit` is the one that the ps has: that of another copy, or of an earlier launch.

A signature maps the name of each part of a call to a digest. A part that only one side has is not compared.
"""

import json
import math
import sys
import types
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path

import xxhash

from psserver.client.sketch import Sketch
from psserver.config import script
from psserver.config.usercode import is_own_file
from psserver.errors import InputError

Signature = Mapping[str, str]

SKETCHED = ("training data", "validation data", "data")  # their digests are lists, made by `sketch.py`

_OF_COPIES = (
    "model",
    "shapes",
    "vocabularies",
    "optimizer",
    "options",
    "epochs",
    "backend",
    "own_data",
    "training data",
)
_ROUNDING = 1e-5  # of an array's norm, by which two processors' results may differ


class Verdict(Enum):
    ADOPT = "the job goes on, or gives its result"
    EXTEND = "a finished call gets more epochs"
    ANEW = "the job is moved aside"


def made_of(parts: Mapping[str, object], sketches: Mapping[str, list[Sketch]]) -> dict[str, str]:
    """Makes the signature of a call of this script."""
    texts = {name: json.dumps(part, default=repr) for name, part in {"script": _code(), **parts}.items()}
    digests = {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in texts.items()}
    return digests | {name: json.dumps(sketch) for name, sketch in sketches.items()}


def _code() -> list[object]:
    """Digests the script, its arguments and seed, and the modules of the user's own that it has imported."""
    if (placed := script.placement()) is None:  # a notebook has no file, so only what the call reaches counts
        return []
    modules = (module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType))
    files = (vars(module).get("__file__", "") for module in modules)
    paths = {Path(name) for name in files if name and is_own_file(name) and Path(name).is_file()}
    return [sys.argv[1:], placed.seed, sorted(xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths)]


def _same_data(first: str, second: str, *, exactly: bool) -> bool:
    """Compares two sketches. A part of one is None where drawing it twice gave two results."""
    ours, theirs = json.loads(first), json.loads(second)
    if not ours or not theirs:
        return True
    return len(ours) == len(theirs) and all(
        a is None or b is None or a[0] == b[0] or (not exactly and _are_close(a, b))
        for a, b in zip(ours, theirs, strict=True)
    )


def _are_close(first: list[object], second: list[object]) -> bool:
    """Compares two arrays of floats by their shapes, their norms and some random projections."""
    if len(first) < 3 or len(first) != len(second) or first[1] != second[1]:
        return False
    ours, theirs = ([float(str(value)) for value in each[2:]] for each in (first, second))
    return all(math.isclose(a, b, abs_tol=_ROUNDING * ours[0]) for a, b in zip(ours, theirs, strict=True))


def _differences(own: Signature, stored: Signature, names: Iterable[str], *, exactly: bool) -> list[str]:
    def differs(name: str) -> bool:
        if name in SKETCHED:
            return not _same_data(own[name], stored[name], exactly=exactly)
        return own[name] != stored[name]

    return [name for name in names if name in own and name in stored and differs(name)]


def check_copy(own: Signature, chiefs: Signature, index: int, *, takes_result: bool = False) -> None:
    """Refuses a copy that would train on something else than the others, or take another experiment's result."""
    names = [*_OF_COPIES, *(("script", "settings", "callbacks", "pretrained weights") if takes_result else ())]
    if different := _differences(own, chiefs, names, exactly=False):
        remedy = "every copy needs the same"
        if {"training data", "vocabularies"} & set(different):
            remedy += ", so sort what comes from a folder or a set, and seed any random split or order"
        raise InputError(f"call {index + 1} of fit differs between the copies in its {', '.join(different)}; {remedy}")


def judge_by_hand(own: Signature, stored: Signature, *, is_over: bool) -> Verdict:
    """Decides for a notebook's call, which is never answered from an earlier one. It may have no seed."""
    names = [name for name in own if name not in ("first weights", "callbacks")]
    return Verdict.ANEW if is_over or _differences(own, stored, names, exactly=True) else Verdict.ADOPT


def judge(
    own: Signature, stored: Signature, where: str, flag: str | None, *, was_finished: bool, can_extend: bool
) -> Verdict:
    """Decides for a call under `psctl run`, whose `flag` is "resume", "restart" or none."""
    # A callback may hold the time of day, which must not keep a job from resuming.
    names = [name for name in own if name != "pretrained weights" and (was_finished or name != "callbacks")]
    different = _differences(own, stored, names, exactly=True)
    if flag == "resume":
        if "shapes" in different:
            raise InputError(f"{where} has weights of other shapes, so it cannot be resumed; use --restart")
        return Verdict.EXTEND if can_extend and "epochs" in different else Verdict.ADOPT
    if flag == "restart" or (was_finished and (different or "script" not in stored)):
        return Verdict.ANEW
    if different:
        raise InputError(
            f"{where} is of an unfinished job that differs in its {', '.join(different)}; add --resume to go on "
            "from its weights, or --restart to move it aside and train anew"
        )
    return Verdict.ADOPT
