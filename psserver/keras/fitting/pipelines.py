"""Makes a `tf.data` pipeline again: with its costly end apart, and with shuffles that give every copy one order.

A shuffle's own order depends on how often it has been read, and the chief's callbacks may read it too.
"""

import contextlib
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from psserver.client.randomness import derive

_Traced = structured_function.StructuredFunctionWrapper
_OTHER_NAMES = {"dataset": "_input_dataset", "options": "_options_attr"}
_ORDERING, _BATCHING = ("Shuffle", "Repeat", "Take", "Skip", "AssertCardinality"), ("Batch", "PaddedBatch")
_MOST_THREADS = 8
_reusing = threading.Lock()


def _inputs(dataset: Any) -> list[Any]:
    return list(dataset._inputs())


def _nodes(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in _inputs(dataset):
        yield from _nodes(each)


def has_generator(dataset: Any) -> bool:
    """Says whether it reads a Python generator, which may give each batch only once."""
    functions = (function._func for node in _nodes(dataset) for function in node._functions())
    return any("from_generator" in getattr(function, "__qualname__", "") for function in functions)


def has_parallel_map(dataset: Any) -> bool:
    return any(hasattr(node, "_num_parallel_calls") and node._functions() for node in _nodes(dataset))


@contextlib.contextmanager
def _reusing_traces() -> Iterator[None]:
    """Has a transformation take a function that is traced already. A new trace would read today's globals."""

    def wrap(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return function if isinstance(function, _Traced) else _Traced(function, *arguments, **keywords)

    with _reusing:
        structured_function.StructuredFunctionWrapper = wrap
        try:
            yield
        finally:
            structured_function.StructuredFunctionWrapper = _Traced


def _remade(node: Any, inputs: dict[int, Any], **own: Any) -> Any:
    """Makes a step of a pipeline again, on what `inputs` has in place of its own, by id."""
    arguments = {}
    for name, parameter in inspect.signature(type(node)).parameters.items():
        value = getattr(node, _OTHER_NAMES.get(name, f"_{name}"), parameter.default)
        if isinstance(value, tf.data.Dataset) or name in ("datasets", "data_inputs"):
            value = tf.nest.map_structure(lambda each: inputs[id(each)], value)
        fixed = {"deterministic": True, "log_warning": False}
        arguments[name] = node.options() if name == "options" else fixed.get(name, value)
    return type(node)(**arguments | own)


def _kind(node: Any) -> str:
    return type(node).__name__.removeprefix("_").removesuffix("Dataset").removeprefix("Parallel")


def is_constant(dataset: Any) -> bool:
    """Says whether it only orders and groups arrays, so that it is the same whenever it is read."""
    sources = (node for node in _nodes(dataset) if not _inputs(node))
    is_in_memory = all(_kind(node) in ("TensorSlice", "Range") for node in sources)
    return is_in_memory and not any(node._functions() for node in _nodes(dataset))


def has_short_batch(dataset: Any) -> bool:
    """Says whether a pass is known to end in a batch that is shorter than those before, in every part."""
    node, specs = dataset, tf.nest.flatten(dataset.element_spec)
    while _kind(node) in ("Map", "Prefetch", "Options", "Cache", "Shuffle"):
        node = node._input_dataset
    if _kind(node) not in _BATCHING or not all(getattr(spec, "shape", ())[:1] == [None] for spec in specs):
        return False
    whole, rest = divmod(int(node._input_dataset.cardinality()), int(node._batch_size))
    return whole > 0 and rest > 0 and not node._drop_remainder


class Split(NamedTuple):
    head: Any  # gives what each batch is made from
    tail: Callable[[Any], Any] | None  # makes the batch
    threads: int
    cause: str | None  # names the step before which there are functions that every copy must run


def split(dataset: Any) -> Split:
    """Takes the maps off a pipeline's end. Each works on one element, so the steps that only order may come first."""
    steps, node = list[Any](), dataset
    while _kind(node) in (*_ORDERING, "Map", "Prefetch", "Options") or (
        _kind(node) in _BATCHING and not any(_kind(each) in _BATCHING for each in steps)
    ):
        steps, node = [node, *steps], node._input_dataset
    costly = any(each._functions() for each in _nodes(node)) and _kind(node) != "Cache"
    cause = f"up to its {_kind(node).lower()}; maps after that run only for a copy's own batches" if costly else None
    batching: Any = next((each for each in steps if _kind(each) in _BATCHING), None)
    maps = [each for each in steps if _kind(each) == "Map"]
    first = [each for each in maps if batching and steps.index(each) < steps.index(batching)]
    if first and not all(
        isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in tf.nest.flatten(node.element_spec)
    ):
        steps, node, maps, first = steps[steps.index(batching) + 1 :], batching, maps[len(first) :], []
        cause = "up to its batch, since the elements differ in shape before their first map"
    if not maps or not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return Split(dataset, None, 1, cause or ("as its batches are ragged or sparse" if maps else None))

    def on(source: Any, step: Any) -> Any:
        return _remade(step, {id(step._input_dataset): source})

    def tail(group: Any) -> Any:
        with _reusing_traces():
            made = tf.data.Dataset.from_tensor_slices(group) if first else tf.data.Dataset.from_tensors(group)
            for step in (*first, *[batching] * bool(first), *maps[len(first) :]):
                made = on(made, step)
        return made.get_single_element()

    try:
        for step in (each for each in steps if _kind(each) in (*_ORDERING, *_BATCHING)):
            node = node.batch(step._batch_size, step._drop_remainder) if step is batching and first else on(node, step)
        traced = tf.function(tail, autograph=False).get_concrete_function(node.element_spec)
    except (TypeError, ValueError, AttributeError, KeyError):
        return Split(dataset, None, 1, "as one of its steps cannot be made again")
    is_parallel = any(hasattr(each, "_num_parallel_calls") for each in maps)
    return Split(node, traced, min(os.cpu_count() or 1, _MOST_THREADS) if is_parallel else 1, cause)


def reseeded(dataset: Any, *key: object, to_compare: bool = False) -> Any | None:
    """Gives the pipeline with an order that follows from `key`, or None if it has a step that cannot be made again.

    What is shuffled once stays so, since a split may rest on it. One `to_compare` has one thread and no cache.
    """
    numbers = itertools.count()

    def again(node: Any) -> Any:
        is_cache = type(node).__name__ == "CacheDataset"
        if is_cache:
            return again(node._input_dataset) if to_compare else node
        inputs, own = {id(each): again(each) for each in _inputs(node)}, dict[str, Any]()
        if getattr(node, "_reshuffle_each_iteration", False):
            own["seed"] = derive(*key, next(numbers))
        if to_compare and hasattr(node, "_num_parallel_calls"):
            own["num_parallel_calls"] = 1
        if (
            not own
            and all(inputs[id(each)] is each for each in _inputs(node))
            and vars(node).get("_deterministic") != "false"
        ):
            return node
        return _remade(node, inputs, **own)

    try:
        with _reusing_traces():
            made = again(dataset)
    except (TypeError, ValueError, AttributeError, KeyError):
        return None
    (options := tf.data.Options()).deterministic = True
    if is_constant(made):
        # There is nothing to tune, and trying would copy its arrays.
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return made.with_options(options)
