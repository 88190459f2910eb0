"""Sequences and optionals. Their structure is settled on import, so only tensors are left."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, TypeProto

from popart import array
from popart.array import Array, concatenate, stack
from popart.plugin import INT64, Item, NDArray, PopartError, Scope, Value, op

Values = tuple[Value, ...]


def _of_one_type(values: Values) -> Values:
    for value in values:
        if value.dtype != values[0].dtype:
            raise PopartError(f"needs tensors of one element type, got {values[0]} and {value}")
    return values


def _index(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise PopartError(f"needs a position in [{-length}, {last}], got {position}")
    return position + length if position < 0 else position


@op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int | None = None, scope: Scope) -> Values:
    return ()


@op("SequenceConstruct", since=11)
def sequence_construct(*inputs: Value, scope: Scope) -> Values:
    return inputs


@op("SequenceLength", since=11)
def sequence_length(sequence: Values, *, scope: Scope) -> Value:
    return scope.constant(np.array(len(sequence), INT64))


@op("SequenceAt", since=11)
def sequence_at(sequence: Values, *, position: int, scope: Scope) -> Value:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


@op("SequenceInsert", since=11)
def sequence_insert(
    sequence: Values, tensor: Value, *, position: int | None = None, scope: Scope
) -> Values:
    _of_one_type((*sequence[:1], tensor))
    index = len(sequence) if position is None else _index(position, len(sequence), len(sequence))
    return (*sequence[:index], tensor, *sequence[index:])


@op("SequenceErase", since=11)
def sequence_erase(sequence: Values, *, position: int = -1, scope: Scope) -> Values:
    index = _index(position, len(sequence), len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@op("ConcatFromSequence", since=11)
def concat_from_sequence(
    sequence: Values, *, axis: int, new_axis: bool = False, scope: Scope
) -> Sequence[Value]:
    if not sequence:
        raise PopartError("needs at least one tensor, got an empty sequence")
    join = stack if new_axis else concatenate
    return scope.apply("joined", lambda *parts: join(parts, axis), sequence)


@op("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, *, split: NDArray | None = None, axis: int = 0, keepdims: bool = True, scope: Scope
) -> Values:
    extent = x.shape[array.normalise_axes(axis, len(x.shape))[0]]
    if split is not None and split.ndim:
        sizes = split.ravel().tolist()
    elif (size := 1 if split is None else int(split)) > 0:
        sizes = [min(size, extent - start) for start in range(0, extent, size)]
    else:
        raise PopartError(f"needs a positive split, got {size}")

    def parts(x: Array) -> list[Array]:
        pieces = array.split(x, sizes, axis)
        return pieces if keepdims or split is not None else [y.squeeze(axis) for y in pieces]

    return tuple(scope.apply("parts", parts, [x], len(sizes))) if sizes else ()


@op("SequenceMap", since=17)
def sequence_map(sequence: Values, *others: Item, body: GraphProto, scope: Scope) -> list[Values]:
    lengths = [len(each) for each in (sequence, *others) if isinstance(each, tuple)]
    if len(set(lengths)) > 1:
        raise PopartError(f"needs sequences of one length, got {lengths}")
    columns: list[list[Value]] = [[] for _ in body.output]
    for index, first in enumerate(sequence):
        rest = [each[index] if isinstance(each, tuple) else each for each in others]
        results = scope.inline(str(index), body, [first, *rest])
        for column, result in zip(columns, results, strict=True):
            if not isinstance(result, Value):
                raise PopartError("needs a body that returns only tensors")
            column.append(result)
    return list(map(tuple, columns))


@op("Optional", since=15)
def optional(x: Item = None, *, type: TypeProto | None = None, scope: Scope) -> Item:
    return x


@op("OptionalHasElement", since=15)
def optional_has_element(x: Item = None, *, scope: Scope) -> Value:
    return scope.constant(np.array(x is not None))


@op("OptionalGetElement", since=15)
def optional_get_element(x: Item, *, scope: Scope) -> Item:
    if x is None:
        raise PopartError("needs an optional that holds something, got an empty one")
    return x
