"""The user's arrays, and how they become the buffers that a device takes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np

from popart import feeds
from popart.errors import PopartError, PopartWarning, not_found, quoted
from popart.specialisation import Specialisation
from popart.tensor_type import NDArray, Shape, TensorType, is_float

BROADCAST = "__broadcast_input/"
"""With an input's name, the key in a model's metadata that gives all replicas the same data."""


class PyStepIO:
    """A step's inputs and anchor arrays by name. Each run sees what the arrays hold by then."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self.binding: Binding | None = None

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """A hint: the arrays are checked once, which costs later runs nothing."""


class PyWeightsIO:
    """Arrays by name, to read weights into or to write them from."""

    def __init__(self, weights: Mapping[str, NDArray]) -> None:
        self.weights = dict(weights)


def check_shape(name: str, given: Shape, expected: TensorType, rank: int) -> None:
    """Accept a buffer that is flat, or that differs in its size-1 axes or its leading axes.

    The last `rank` axes of `expected` are the tensor's own. The first of these is its batch, and
    may be merged with those before it or be split, but not be reordered.
    """
    if given == expected.shape:
        return
    sizes = [size for size in given if size != 1]
    boundary = len(expected.shape) - max(rank - 1, 0)
    trailing = [size for size in expected.shape[boundary:] if size != 1]
    leading = sizes[: max(len(sizes) - len(trailing), 0)]
    cuts, needed = ({1, *accumulate(each, mul)} for each in (leading, expected.shape[:boundary]))
    regrouped = sizes[len(leading) :] == trailing and (cuts <= needed or needed <= cuts)
    if prod(given) != expected.size or not (len(sizes) <= 1 or regrouped):
        raise PopartError(f"{name!r} needs {expected}, got shape {list(given)}")


def check_destination(name: str, array: Any, expected: TensorType, rank: int) -> None:
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        kind = "a read-only one" if isinstance(array, np.ndarray) else type(array).__name__
        raise PopartError(f"{name!r} needs a NumPy array to be written into, got {kind}")
    feeds.as_array(name, array)
    if is_float(expected.dtype) and not is_float(array.dtype):
        raise PopartError(f"{name!r} is {expected.dtype}, which an array of {array.dtype} loses")
    check_shape(name, array.shape, expected, rank)


def deliver(name: str, data: NDArray, destination: NDArray) -> None:
    destination[...] = feeds.convert(name, data, destination.dtype).reshape(destination.shape)


def _check_names(
    kind: str, given: Collection[str], needed: Collection[str], known: Collection[str]
) -> None:
    for name in given:
        if name not in known:
            raise not_found(kind, name, known)
    if missing := [name for name in needed if name not in given]:
        raise PopartError(
            f"missing {kind}: needs an array for {quoted(missing)}, got {quoted(given) or 'none'}"
        )


class Binding:
    """A `PyStepIO` checked against one program.

    The device works on views of the user's arrays. Only an array that it cannot take, for its
    type, its layout or an overlap with another, goes through a buffer of its own at each run.
    """

    def __init__(
        self,
        stepio: PyStepIO,
        compiled: Specialisation,
        initializers: Collection[str],
        broadcast: Collection[str],
    ) -> None:
        graph, inputs, anchors = compiled.graph, compiled.input_types, compiled.anchor_types
        if ignored := [name for name in stepio.inputs if name in initializers]:
            # PopART programs do pass these, and there too they are not read.
            message = f"the initializers {quoted(ignored)} are not inputs; use writeWeights()"
            warnings.warn(message, PopartWarning, stacklevel=3)
        _check_names("input", stepio.inputs, inputs, {*graph.inputs, *ignored})
        _check_names("anchor", stepio.outputs, anchors, anchors)
        self._replica_axes: dict[str, int] = {}
        for name, expected in inputs.items():
            shape, rank = (
                feeds.as_array(name, stepio.inputs[name]).shape,
                len(graph.inputs[name].shape),
            )
            if name in broadcast and compiled.plan.replicas > 1:
                self._replica_axes[name] = axis = len(expected.shape) - rank - 1
                sizes = expected.shape[:axis] + expected.shape[axis + 1 :]
                expected = TensorType(sizes, expected.dtype)
            check_shape(name, shape, expected, rank)
        for name, expected in anchors.items():
            rank = len(graph.anchors[name].value.shape)
            check_destination(name, stepio.outputs[name], expected, rank)

        given = [*map(stepio.inputs.get, inputs), *map(stepio.outputs.get, anchors)]
        types = [*inputs.values(), *anchors.values()]
        direct = _usable_directly(given, types)
        buffers = [
            direct[index].reshape(each.shape) if index in direct else np.empty(*each)
            for index, each in enumerate(types)
        ]
        count = len(inputs)
        copied: list[tuple[int, tuple[str, Any, NDArray]]] = [
            (index, entry)
            for index, entry in enumerate(zip([*inputs, *anchors], given, buffers, strict=True))
            if index not in direct
        ]
        self.compiled = compiled
        self._inputs, self._anchors = buffers[:count], buffers[count:]
        self._copied_in = [entry for index, entry in copied if index < count]
        self._copied_out = [entry for index, entry in copied if index >= count]
        for name, array, _ in self._copied_out:
            for other, rival in stepio.outputs.items():
                if other != name and np.shares_memory(array, rival):
                    raise PopartError(
                        f"the anchors {name!r} and {other!r} need separate arrays, but theirs "
                        "share memory"
                    )

    def run(self) -> None:
        for name, source, buffer in self._copied_in:
            if name in self._replica_axes:
                for replica in range(self.compiled.plan.replicas):
                    deliver(
                        name, source, np.moveaxis(buffer, self._replica_axes[name], 0)[replica, ...]
                    )
            else:
                deliver(name, source, buffer)
        self.compiled.run(self._inputs, self._anchors)
        for name, destination, buffer in self._copied_out:
            deliver(name, buffer, destination)


def _usable_directly(given: list[Any], types: list[TensorType]) -> dict[int, NDArray]:
    """By position, arrays that are contiguous, of the right type, and clear of one another."""
    candidates = [
        (array.__array_interface__["data"][0], index, np.asarray(array))
        for index, (array, expected) in enumerate(zip(given, types, strict=True))
        if isinstance(array, np.ndarray)
        and array.dtype == expected.dtype
        and array.size == expected.size
        and array.flags.c_contiguous
        and array.flags.aligned
    ]
    usable, end = {}, 0
    for start, index, array in sorted(candidates):
        if start >= end:
            usable[index], end = array, start + array.nbytes
    return usable
