"""A loop's variables that follow from the count of its batches alone, such as `step += 1` and `tau *= 0.99`.

A copy runs their statements for the batches that it does not have too, so it has one machine's values.
"""

import ast
import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from types import FrameType
from typing import Any

import numpy as np

from psserver.torch import frames, source

_FUNCTIONS = re.compile(
    r"min|max|abs|int|float|bool|round|len|pow|math\.\w+|(np|numpy)\.(exp|log|sqrt|cos|power|m..imum|clip|interp)"
)
_VALUES, _COUNT = "__values", "__count"


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | np.number | np.bool_)


class _Slicer(ast.NodeTransformer):
    """Keeps the statements that assign these variables from each other, and has them do so in a dict."""

    def __init__(self, variables: Set[str], stored: Set[str]) -> None:
        self._variables, self._others = variables, stored - variables
        self.kept: set[ast.AST] = set()  # the targets

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and ast.unparse(node) in self._variables:
            return ast.Subscript(ast.Name(_VALUES, ast.Load()), ast.Constant(ast.unparse(node)), node.ctx)
        return self.generic_visit(node)

    def _is_known(self, *expressions: ast.expr) -> bool:
        return all(
            bool(_FUNCTIONS.fullmatch(ast.unparse(node.func)))
            if isinstance(node, ast.Call)
            else isinstance(node, (*source.PURE, ast.Tuple, ast.List, ast.Set))
            and ast.unparse(node) not in self._others
            for each in expressions
            for node in ast.walk(each)
        )

    def sliced(self, statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        for node in statements:
            if isinstance(node, ast.If) and self._is_known(node.test):
                body, other = ([*self.sliced(each), ast.Pass()] for each in (node.body, node.orelse))
                if len(body + other) > 2:
                    yield ast.If(self.visit(copy.deepcopy(node.test)), body, other)
            elif isinstance(node, ast.Continue):
                yield node
            elif source.skips_in_turn(node):
                return
            elif isinstance(node, ast.Assign | ast.AugAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if {*map(ast.unparse, targets)} <= self._variables and self._is_known(node.value, *targets):
                    self.kept.update(targets)
                    yield self.visit(copy.deepcopy(node))


@functools.lru_cache(maxsize=256)
def _slice_of(loop: ast.For, excluded: frozenset[str]) -> tuple[frozenset[str], Any]:
    """Finds the variables of which every assignment can be repeated, and compiles those for any count of batches."""
    stores = [(ast.unparse(node), node) for node in source.stores_in(loop)]
    stored = frozenset(text for text, _ in stores)
    variables = frozenset(text for text in stored - excluded if "param_groups" not in text)
    while True:
        statements = list((slicer := _Slicer(variables, stored)).sliced(loop.body))
        if not (lost := variables & {text for text, node in stores if node not in slicer.kept}):
            break
        variables -= lost
    module = ast.parse(f"for __position in range({_COUNT}): pass")
    module.body[0].body += statements  # type: ignore[attr-defined]
    return variables, compile(ast.fix_missing_locations(module), "<loop>", "exec")


class Recurrences:
    """It lasts for one epoch."""

    def __init__(self, frame: FrameType, loop: ast.For) -> None:
        self._frame, self._loop, self._excluded = frame, loop, frozenset[str]()
        self._first = self._present()
        self._values, self._position = dict(self._first), 0
        self._exclude({text for text, value in self._first.items() if not _is_scalar(value)})

    def _slice(self) -> tuple[frozenset[str], Any]:
        return _slice_of(self._loop, self._excluded)

    def _present(self) -> dict[str, Any]:
        return frames.existing(self._frame, self._slice()[0])

    def _exclude(self, texts: Set[str]) -> None:
        self._excluded |= frozenset(texts)
        self._first = {text: value for text, value in self._first.items() if text in self._slice()[0]}
        self._values, self._position = dict(self._first), 0

    def at(self, position: int) -> Mapping[str, Any]:
        """Gives their values after so many batches."""
        while self._slice()[0] and self._position != position:
            if position < self._position:
                self._values, self._position = dict(self._first), 0
                continue
            count = position - self._position if self._position else 1  # the first shows which are tensors
            try:
                exec(
                    self._slice()[1],
                    self._frame.f_globals,
                    {**self._frame.f_locals, _VALUES: self._values, _COUNT: count},
                )
            except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError):
                self._exclude(self._slice()[0])  # they read what only a batch makes
                break
            self._position += count
            if others := {text for text, value in self._values.items() if not _is_scalar(value)}:
                self._exclude(others)
        return self._values

    def differing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Gives those of these values that the loop does not have."""
        own = self._present()
        return {k: v for k, v in values.items() if not (k in own and _is_scalar(own[k]) and own[k] == v)}

    def check(self, expected: Mapping[str, Any]) -> None:
        """Drops those to which a batch has given other values, since they read something that it changes."""
        if wrong := self.differing(expected):
            self._exclude(wrong.keys())
