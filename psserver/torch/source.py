"""Reads the text of the user's loop over the batches, to learn which of its variables span all copies' batches."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Set
from types import CodeType
from typing import Any, NamedTuple

from psserver.torch.totals import APPEND, MAX, MIN, SUM

PURE = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.IfExp),
    *(ast.expr_context, ast.cmpop, ast.boolop, ast.operator, ast.unaryop),
)
_SETS_RATE = re.compile(r"(^|[._])lr(_|$)|learning_rate|warm|sched", re.IGNORECASE)  # of a function's name


class Exit(NamedTuple):
    """An `if` that leaves the loop by a test of counts alone."""

    test: Any  # compiled
    reads_index: bool
    counted: dict[str, int]  # what each counter has gained in this batch by then
    is_first: bool  # nothing has been trained in this batch by then


class Body(NamedTuple):
    totals: dict[str, str]  # the rule of each expression that builds up over the batches
    counters: dict[str, int | None]  # the sums that the loop also reads, with a batch's gain if that is fixed
    flags: set[str]  # that it sets to a constant
    carried_over: set[str]  # that a call takes from one batch and gives to the next
    enumerated: tuple[str, Any] | None  # the index's name, and its start compiled
    stepped: set[str]  # whose `step` it calls at every batch
    exits: list[Exit]
    exits_by_index: bool  # in some other way
    entry_sums: set[str]  # the arrays to whose entries it adds, and which it does not read
    memories: set[str]  # those whose entries it both writes and reads, by an index of the batch's
    wrapper: str | None  # a function around the batches that counts or pairs them
    per_index: set[str]  # the sums that it divides by enumerate's index
    per_total: set[str]  # those that it divides by another sum
    rate_follows_index: bool


@functools.lru_cache(maxsize=64)
def loop_at(code: CodeType, line: int) -> ast.For | None:
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
    return next((loop for loop in loops if loop.lineno <= line <= (loop.iter.end_lineno or 0)), None)


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def stores_in(loop: ast.For) -> list[ast.AST]:
    nodes = (node for each in (loop.target, *loop.body) for node in ast.walk(each))
    return [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]


def skips_in_turn(statement: ast.stmt) -> bool:
    """Says whether a statement skips the rest of some batches by their count, as gradient accumulation does."""
    kinds = {type(node) for node in ast.walk(statement)}
    return isinstance(statement, ast.If) and {ast.Continue, ast.Mod} <= kinds


def _compiled(node: ast.expr) -> Any:
    return compile(ast.Expression(node), "<loop>", "eval")


def _is_call_of(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _total_in(node: ast.AST) -> tuple[ast.expr, str] | None:
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub):
        return node.target, SUM
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("append", "extend"):
        return node.func.value, APPEND
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        (target,), value = node.targets, node.value
        if (
            isinstance(value, ast.BinOp)
            and isinstance(value.op, ast.Add)
            and ast.unparse(value.left) == ast.unparse(target)
        ):
            return target, SUM
        if (
            isinstance(value, ast.Call)
            and _is_call_of(value, MAX, MIN)
            and ast.unparse(target) in map(ast.unparse, value.args)
        ):
            return target, ast.unparse(value.func)
    return None


def _leaves(node: ast.AST) -> bool:
    """Says whether a statement can leave the loop that it stands in."""
    if isinstance(node, ast.For | ast.While | ast.FunctionDef):
        return not isinstance(node, ast.FunctionDef) and any(isinstance(each, ast.Return) for each in ast.walk(node))
    return isinstance(node, ast.Break | ast.Return) or any(map(_leaves, ast.iter_child_nodes(node)))


def _test_of(statements: list[ast.stmt]) -> ast.expr:
    """Makes the test by which these statements leave the loop, through any nested `if`."""
    tests: list[ast.expr] = [ast.Constant(False)]
    for each in filter(_leaves, statements):
        if isinstance(each, ast.If):
            tests.append(ast.IfExp(each.test, _test_of(each.body), _test_of(each.orelse)))
        else:  # what any other block does is not known
            tests.append(ast.Constant(True) if isinstance(each, ast.Break | ast.Return) else ast.Yield())
    return ast.fix_missing_locations(ast.BoolOp(ast.Or(), [*tests, tests[0]]))


def _wrapper_of(loop: ast.For) -> str | None:
    calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
    inner = {each for call in calls if ast.unparse(call.func).endswith(".batches") for each in ast.walk(call)}
    names = (ast.unparse(call.func).rpartition(".")[2] for call in calls if call not in inner)
    return next((name for name in names if name in ("zip", "zip_longest", "islice")), None)


def _written_by_entry(nodes: list[ast.AST], assigned: set[str]) -> tuple[set[str], set[str]]:
    """Finds the `entry_sums` and the `memories`."""
    entries = [
        node
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name)
    ]
    added = {node.target for node in nodes if isinstance(node, ast.AugAssign) and _total_in(node)}
    roots = {each.value for each in entries}
    read = {node.id for node in nodes if isinstance(node, ast.Name) and node not in roots}
    by_batch = [each for each in entries if names_in([each.slice]) & assigned and ":" not in ast.unparse(each.slice)]
    sums = names_in(roots) - names_in(each.value for each in entries if each not in added)
    return sums - read, names_in(each.value for each in by_batch) & read - assigned


def _index_of(loop: ast.For) -> tuple[str, Any] | None:
    counting = next((node for node in ast.walk(loop.iter) if _is_call_of(node, "enumerate")), None)
    if not (isinstance(counting, ast.Call) and isinstance(loop.target, ast.Tuple)):
        return None
    start = [*counting.args[1:], *(each.value for each in counting.keywords), ast.parse("0", mode="eval").body][0]
    return ast.unparse(loop.target.elts[0]), _compiled(start)


@functools.lru_cache(maxsize=64)
def body_of(loop: ast.For) -> Body:
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    updates = {node: found for node in nodes if (found := _total_in(node))}
    own = {id(target) for target, _ in updates.values()}
    assigned = {ast.unparse(node) for node in stores_in(loop) if id(node) not in own}
    totals = {ast.unparse(target): rule for target, rule in updates.values() if not names_in([target]) & assigned}
    totals = {text: rule for text, rule in totals.items() if text not in assigned}
    inside = {id(each) for node, (_, rule) in updates.items() if rule != APPEND for each in ast.walk(node)}
    read = {ast.unparse(n) for n in nodes if isinstance(n, ast.Name | ast.Attribute) and id(n) not in inside}
    counters: dict[str, int | None] = {text: None for text, rule in totals.items() if rule == SUM and text in read}
    index, exits, counted, has_trained, exits_by_index = _index_of(loop), [], dict[str, int](), False, False
    changing, has_skipped = assigned | totals.keys(), False
    for statement in loop.body:
        has_skipped |= skips_in_turn(statement)
        if isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add):
            text, gain = ast.unparse(statement.target), getattr(statement.value, "value", None)
            is_only = sum(ast.unparse(target) == text for target, _ in updates.values()) == 1
            if text in counters and type(gain) is int and is_only and not has_skipped:
                counters[text] = counted[text] = gain
        elif _leaves(statement):
            tests = [node.test for node in ast.walk(statement) if isinstance(node, ast.If) and _leaves(node)]
            reads_index, test = index is not None and index[0] in names_in(tests), _test_of([statement])
            parts = [part for each in (test, *tests) for part in ast.walk(each)]
            moving = {ast.unparse(part) for part in parts if isinstance(part, ast.expr)} & changing
            fixed = {text for text in counters if text.isidentifier()} | {index[0] if index else ""}
            is_pure = all(isinstance(part, PURE) or _is_call_of(part, "len") for part in parts)
            if is_pure and moving and moving <= fixed:
                exits.append(Exit(_compiled(test), reads_index, dict(counted), not has_trained))
            else:
                exits_by_index |= reads_index and moving == {index[0] if index else ""}
        has_trained |= any(
            isinstance(node, ast.Call) and "step" in ast.unparse(node.func) for node in ast.walk(statement)
        )
    calls = (
        each.value.func
        for each in loop.body
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call) and not each.value.args
    )
    stepped = {ast.unparse(each.value) for each in calls if isinstance(each, ast.Attribute) and each.attr == "step"}
    constants = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant))
    flags = {ast.unparse(target) for node in constants for target in node.targets if isinstance(node.value.value, bool)}  # type: ignore[attr-defined]
    carried_over, (sums, memories) = _carried_over(loop) - totals.keys(), _written_by_entry(nodes, assigned)
    indexes = {index[0]} if index else set()
    return Body(
        *(totals, counters, flags, carried_over, index, stepped, exits, exits_by_index, sums, memories),
        wrapper=_wrapper_of(loop),
        per_index=_divided_by(nodes, indexes),
        per_total=_divided_by(nodes, totals.keys()),
        rate_follows_index=_rate_follows(nodes, indexes),
    )


def _texts_in(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)}


def _divided_by(nodes: list[ast.AST], divisors: Set[str]) -> set[str]:
    quotients = (node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div))
    return {text for each in quotients if _texts_in(each.right) & divisors for text in _texts_in(each.left)}


def _rate_follows(nodes: list[ast.AST], names: Set[str]) -> bool:
    """Says whether the loop sets a learning rate by these names, or by what it computes from them."""
    derived = set(names)
    for node in sorted((each for each in nodes if isinstance(each, ast.Assign)), key=lambda each: each.lineno):
        if names_in([node.value]) & derived:
            derived |= {each.id for each in node.targets if isinstance(each, ast.Name)}

    def sets_rate(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return bool(_SETS_RATE.search(ast.unparse(node.func)))
        return isinstance(node, ast.Assign | ast.AugAssign) and bool(re.match(r"\S+\['lr'] .?=", ast.unparse(node)))

    guards = (node for node in nodes if isinstance(node, ast.If) and "%" not in ast.unparse(node.test))
    return any(sets_rate(node) and names_in([node]) & derived for node in nodes) or any(
        names_in([each.test]) & derived and any(map(sets_rate, ast.walk(each))) for each in guards
    )


def _carried_over(loop: ast.For) -> set[str]:
    """Finds the names that the loop reads before it assigns them, and gives to a call that returns their successors."""
    known, found = names_in([loop.target]), set[str]()
    assignments = (node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Assign))
    for node in assignments:
        targets = names_in(node.targets)
        if isinstance(node.value, ast.Call) and isinstance(node.targets[0], ast.Tuple):
            found |= (targets & names_in([*node.value.args, *node.value.keywords])) - known
        known |= targets - names_in([node.value])
    return found
