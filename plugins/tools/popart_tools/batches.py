"""Turns the user's data, arrays by name or an iterable of batches, into batches for a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from popart.plugin import (
    NDArray,
    OnnxModel,
    PopartError,
    Shape,
    TensorType,
    as_array,
    convert,
    is_float,
    quoted,
)

Batch: TypeAlias = Mapping[str, Any]
Data: TypeAlias = Batch | Iterable[Batch | Sequence[Any]]

LABELS = "labels"
DEFAULT_BATCH_SIZE = 32


class Portion(NamedTuple):
    batch: dict[str, NDArray]
    examples: int
    rows: int | None
    """If filler follows the batch's examples, how many those are."""


def as_batch(batch: object) -> dict[str, NDArray]:
    if not isinstance(batch, Mapping):
        raise PopartError(f"needs arrays by name, as in {{'x': x}}, got {type(batch).__name__}")
    return {name: as_array(name, array) for name, array in batch.items()}


def named_batch(batch: object, inputs: Iterable[str]) -> dict[str, NDArray]:
    """Also takes what a DataLoader gives: the inputs, in order or by name, and then the labels."""
    if not isinstance(batch, tuple | list):
        return as_batch(batch)
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return as_batch({**batch[0], LABELS: batch[1]})
    names = [*inputs, LABELS]
    if len(batch) not in (len(names) - 1, len(names)):
        raise PopartError(f"a batch in order holds {quoted(names)}, got {len(batch)} item(s)")
    return as_batch(dict(zip(names, batch, strict=False)))


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise PopartError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def count_examples(arrays: Mapping[str, NDArray]) -> int:
    """The length that all the arrays share. One of rank 0 goes to every batch, as it is."""
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        listed = ", ".join(f"{length} in {name!r}" for name, length in lengths.items())
        raise PopartError(
            f"needs the same number of examples in each array, and not 0, got {listed or 'none'}"
        )
    return next(iter(lengths.values()))


def leading_size(inputs: Iterable[str], batch: Mapping[str, NDArray]) -> int:
    """How many examples a batch has, going by the first of the model's inputs that has an axis."""
    return next((len(batch[x]) for x in inputs if x in batch and batch[x].ndim), 1)


def example_axis(name: str, shapes: Sequence[tuple[Shape, int]]) -> int:
    """The axis of a tensor that its examples lie along, from its shape in batches of some sizes."""
    fitting = [i for i in range(len(shapes[0][0])) if all(x[i : i + 1] == (n,) for x, n in shapes)]
    if fitting[:1] != [0] and len(fitting) != 1:
        shape, size = shapes[-1]
        raise PopartError(
            f"needs one axis of {name!r} to hold {size} example(s), got {list(shape)}"
        )
    return fitting[0]


def require_examples_first(model: OnnxModel) -> None:
    """Refuse to cut up an input whose first axis is known to be time."""
    for node in model.proto.graph.node:
        is_recurrent = node.op_type in ("RNN", "GRU", "LSTM") and node.input[0] in model.inputs
        if is_recurrent and not any(each.name == "layout" and each.i for each in node.attribute):
            raise PopartError(
                f"needs examples along the first axis of {node.input[0]!r}, but {node.op_type} "
                "reads time there; pass whole batches, without accumulation or replicas"
            )


def take_rows(arrays: Mapping[str, NDArray], rows: NDArray) -> dict[str, NDArray]:
    taken = dict(arrays)
    for name, array in arrays.items():
        if array.ndim:
            # `take` is twice as fast as indexing, but would first copy all of a strided array.
            taken[name] = array.take(rows, 0) if array.flags.c_contiguous else array[rows]
    return taken


def fixed_batch_size(model: OnnxModel) -> int | None:
    sizes = {declared.shape[0] for declared in model.inputs.values() if declared.shape}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) else None


def smallest_types(model: OnnxModel, symbolic: int = 1) -> dict[str, TensorType]:
    return {
        name: TensorType(tuple(n if isinstance(n, int) else symbolic for n in shape or ()), dtype)
        for name, (shape, dtype) in model.inputs.items()
    }


class Batches:
    """Data that can be gone through once for each epoch."""

    def __init__(
        self,
        model: OnnxModel,
        data: Data,
        batch_size: int | None,
        passes: int,
        fill: bool = True,
        parts: int | None = None,
    ) -> None:
        """For training, each batch is for at least that many `parts`, which are micro-batches.

        Without `parts`, a model with a fixed batch size gets batches of just that size.
        """
        self._inputs, self._fill, self._parts = model.inputs, fill, parts or 1
        self._fixed = self._filled = (fixed := fixed_batch_size(model)) and fixed * self._parts
        self._most = None if parts else fixed
        self.layout = "an iterable of batches"
        """What a position in an epoch depends on."""
        self.arrays: dict[str, NDArray] | None = None
        self.count: int | None
        """How many batches make an epoch, if that is known."""
        if isinstance(data, Mapping):
            require_examples_first(model)
            self.arrays = as_batch(data)
            self._examples = count_examples(self.arrays)
            self._size = self._choose_size(batch_size)
            self._check_filler(self._examples)
            self.layout = f"{self._examples} examples in batches of {self._size}"
            # Filled to the size of the others, a short batch is cut into parts as they are.
            usual = min(self._size, self._examples)
            if self._fixed:
                self._filled = -(-usual // self._fixed) * self._fixed
            elif self._parts > 1:
                self._filled = usual
            self.count = -(-self._examples // self._size)
            for name, declared in model.inputs.items():
                if name in self.arrays and not is_float(declared.dtype):
                    self.arrays[name] = convert(name, self.arrays[name], declared.dtype)
            return
        if not isinstance(data, Iterable) or isinstance(data, str | bytes | np.ndarray):
            raise PopartError(
                f"needs arrays by name or an iterable of batches, got {type(data).__name__}"
            )
        if batch_size is not None:
            raise PopartError("batch_size is for arrays by name, but the data is in batches")
        if passes > 1 and isinstance(data, Iterator):
            raise PopartError(
                f"an iterator can be read only once, but there are {passes} epochs; "
                "pass a list, or an object that starts again each time it is iterated"
            )
        self._iterable = data
        try:
            self.count = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A PyTorch DataLoader over a stream has __len__, but no length.
            self.count = None

    def _choose_size(self, asked: int | None) -> int:
        if asked is None:
            return self._fixed or DEFAULT_BATCH_SIZE * self._parts
        asked = whole_number("batch_size", asked, 1)
        return self._most or asked

    def _check_filler(self, examples: int) -> None:
        if self._fixed and examples % self._fixed and not self._fill:
            raise PopartError(
                f"the model computes its loss over exactly {self._fixed} examples, "
                f"so it needs a multiple of that, got {examples}"
            )

    def epoch(self, shuffler: np.random.Generator | None = None) -> Iterator[Portion]:
        """A model with a fixed batch size has its short batch filled by repeating its rows."""
        batches = self._split(self.arrays, shuffler) if self.arrays else self._read()
        for batch, rows in batches:
            if self._filled and rows < self._filled:
                self._check_filler(rows)
                filled = take_rows(batch, np.arange(self._filled) % count_examples(batch))
                yield Portion(filled, rows, rows)
            else:
                yield Portion(batch, rows, None)

    def _split(
        self, arrays: Mapping[str, NDArray], shuffler: np.random.Generator | None
    ) -> Iterator[tuple[dict[str, NDArray], int]]:
        order = shuffler.permutation(self._examples) if shuffler else np.arange(self._examples)
        for start in range(0, self._examples, self._size):
            rows = order[start : start + self._size]
            yield take_rows(arrays, rows), len(rows)

    def _read(self) -> Iterator[tuple[dict[str, NDArray], int]]:
        batch = None
        for batch in (named_batch(each, self._inputs) for each in self._iterable):
            length = leading_size(self._inputs, batch)
            if not self._most or length <= self._most:
                yield batch, length
                continue
            for rows in np.split(
                np.arange(count_examples(batch)), range(0, length, self._most)[1:]
            ):
                yield take_rows(batch, rows), len(rows)
        if batch is None:
            raise PopartError("needs at least one batch, got none")
