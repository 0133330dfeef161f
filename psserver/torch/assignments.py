"""Reads the user's own source for how it assigns attributes and an optimizer's settings."""

import ast
import functools
import linecache
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from psserver.config.usercode import is_own_file

SUM, PRODUCT = "sum", "product"

_OPERATIONS = {ast.Add: SUM, ast.Sub: SUM, ast.Mult: PRODUCT, ast.Div: PRODUCT}


class Assignment(NamedTuple):
    of_class: str | None  # in which it stands
    is_to_self: bool
    operation: str | None  # by which the new value follows from the old
    is_plain: bool  # it is that operation and no more, or else a constant
    is_cyclic: bool  # it is a sum that its function also wraps, or sets back to 0
    beside: frozenset[str]  # the attributes that its block assigns; "" stands for a buffer


class _Store(NamedTuple):
    target: ast.expr
    value: ast.expr
    tests: str  # of each `if` around it
    block: ast.AST


def to_attributes(owner: object) -> dict[str, list[Assignment]]:
    """Lists the assignments, outside `__init__`, that may reach each of an object's attributes."""
    classes, found = _classes_of([owner]), _all()
    reaching = {
        key: [each for each in found[key] if each.of_class in classes or not each.is_to_self]
        for key in found.keys() & vars(owner).keys()
    }
    return {key: own for key, own in reaching.items() if own}


def is_local(owner: object, assignments: Sequence[Assignment]) -> bool:
    """Says whether a number describes one copy's own state, as a cached tensor's size or a running count does."""
    plain = (each for each in assignments if each.is_to_self and not each.operation)
    describes = any(isinstance(vars(owner).get(key), Tensor | None) for each in plain for key in each.beside)
    return describes or any(each.is_cyclic for each in assignments)


def to_setting(key: str, schedulers: Sequence[object]) -> list[Assignment]:
    """Lists those that may reach an optimizer's setting: the ones in the user's own schedulers, if there are any."""
    classes = _classes_of(schedulers)
    return [each for each in _all().get(key, ()) if not each.is_to_self and (each.of_class in classes or not classes)]


def _classes_of(owners: Sequence[object]) -> set[str]:
    return {kind.__name__ for each in owners for kind in type(each).__mro__}


def common_operation(assignments: Sequence[Assignment]) -> str | None:
    """Gives the operation of a plain sum or product, to which copies can add in any order."""
    operations = {each.operation for each in assignments} - {None}
    return operations.pop() if len(operations) == 1 and all(each.is_plain for each in assignments) else None


def _all() -> dict[str, list[Assignment]]:
    return _in_files(len(sys.modules), len(linecache.cache))


@functools.lru_cache(maxsize=1)
def _in_files(*_counts: int) -> dict[str, list[Assignment]]:
    """Reads the modules, and a notebook's cells, again if there are more."""
    modules = (vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is type(sys))
    found = defaultdict(list)
    for name in filter(is_own_file, {*modules, *linecache.cache}):
        for key, assignment in _in_file(name):
            found[key].append(assignment)
    return dict(found)


@functools.cache
def _in_file(name: str) -> list[tuple[str, Assignment]]:
    try:
        return list(_in_scope(ast.parse("".join(linecache.getlines(name))), None))
    except (SyntaxError, ValueError):  # a compiled module, or a cell with magics
        return []


def _in_scope(scope: ast.AST, of_class: str | None) -> Iterator[tuple[str, Assignment]]:
    nodes, stores = [(each, "", scope) for each in ast.iter_child_nodes(scope)], list[_Store]()
    beside = defaultdict[ast.AST, set[str]](set)
    for node, tests, block in nodes:
        if isinstance(node, ast.ClassDef):
            yield from _in_scope(node, node.name)
        elif isinstance(node, ast.FunctionDef):
            yield from _in_scope(node, of_class) if node.name != "__init__" else ()
        elif isinstance(node, ast.AugAssign):
            stores.append(_Store(node.target, ast.BinOp(node.target, node.op, node.value), tests, block))
        elif isinstance(node, ast.Assign):
            pairs = [pair for target in node.targets for pair in _unpacked(target, node.value)]
            stores += [_Store(*pair, tests, block) for pair in pairs]
            beside[block] |= {each.attr for each, _ in pairs if isinstance(each, ast.Attribute)}
        elif isinstance(node, ast.Expr):
            beside[block] |= {""} if "register_buffer(" in ast.unparse(node) else set()
        elif not isinstance(node, ast.expr):
            inner = f"{tests} {ast.unparse(node.test)}" if isinstance(node, ast.If) else tests
            nodes += [(each, inner, node) for each in ast.iter_child_nodes(node)]
    keyed = [(key, ast.unparse(each.target), each) for each in stores if isinstance(key := _key_of(each.target), str)]
    counts = Counter(text for _, text, _ in keyed)
    reset = {text for _, text, each in keyed if isinstance(each.value, ast.Constant) and not each.value.value}
    for key, text, (_, value, tests, block) in keyed:
        steps = [each for each in ast.walk(value) if isinstance(each, ast.BinOp) and _has_operand(each, text)]
        operation = _OPERATIONS.get(type(steps[0].op)) if steps else None
        is_alone = steps == [value] and bool(operation) and counts[text] == 1 and text not in tests
        is_cyclic = operation == SUM and (text in reset or isinstance(getattr(value, "op", None), ast.Mod))
        is_plain, is_to_self = is_alone or isinstance(value, ast.Constant), text == f"self.{key}"
        yield key, Assignment(of_class, is_to_self, operation, is_plain, is_cyclic, frozenset(beside[block]))


def _unpacked(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    targets, values = getattr(target, "elts", [target]), getattr(value, "elts", ())
    is_paired = isinstance(target, ast.Tuple) and len(targets) == len(values)
    return list(zip(targets, values if is_paired else [value] * len(targets), strict=True))


def _key_of(target: ast.expr) -> object:
    if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
        return target.slice.value
    return getattr(target, "attr", None)


def _has_operand(node: ast.BinOp, text: str) -> bool:
    operands = (node.left, node.right) if isinstance(node.op, ast.Add | ast.Mult) else (node.left,)
    return text in map(ast.unparse, operands)
