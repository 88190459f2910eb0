"""Ops that run a subgraph."""

from collections.abc import Callable, Sequence

from onnx import GraphProto

from popart.array import Array, arange, check, loop, take, where, zeros
from popart.plugin import INT64, Item, PopartError, Scope, TensorType, Value
from popart_ops.common import at_least, graphcore_op, shaped
from popart_ops.graphcore.slicing import sequence_slice


@graphcore_op("Call", builder_name="call")
def call(*inputs: Value, num_outputs: int = 1, callee: GraphProto, scope: Scope) -> Sequence[Item]:
    """The subgraph is inlined. A device compiles equal kernels once in any case."""
    return scope.inline("callee", callee, inputs)


def _unpacked(data: Array, offsets: Array, lengths: Array, longest: int) -> Array:
    """A row for each sequence, filled up with zeros."""
    check(lengths <= longest, lengths, f"needs sequences of at most {longest} elements")
    present = arange(longest) < lengths[:, None]
    rows = take(data, where(present, offsets[:, None].astype(INT64) + arange(longest), 0))
    return where(present.reshape(present.shape, [1] * (data.ndim - 1)), rows, 0)


@graphcore_op("PackedDataBlock", builder_name="packedDataBlock")
def packed_data_block(
    *inputs: Value,
    max_sequence_lengths: Sequence[int],
    result_size: int,
    callback_batch_size: int,
    callback: GraphProto,
    scope: Scope,
) -> Sequence[Item]:
    """Takes data, offsets and lengths for each argument, then the result's offsets and lengths."""
    if len(inputs) != 3 * len(max_sequence_lengths) + 2:
        raise PopartError(
            f"needs three inputs for each of {len(max_sequence_lengths)} maximum length(s) "
            f"and two more, got {len(inputs)}"
        )
    count, batch = inputs[-1].type.size, at_least("callbackBatchSize", callback_batch_size, 1)
    if count % batch:
        raise PopartError(f"needs a callbackBatchSize that divides {count} sequences, got {batch}")
    types = [
        TensorType((batch, longest, *data.shape[1:]), data.dtype)
        for data, longest in zip(inputs[::3], max_sequence_lengths, strict=False)
    ]

    def whole(step: Callable[..., list[Array]], *arrays: Array) -> Array:
        *_, offsets, lengths = arrays
        batches = [
            _unpacked(
                arrays[3 * i], arrays[3 * i + 1], shaped("lengths", arrays[3 * i + 2], count), n
            )
            for i, n in enumerate(max_sequence_lengths)
        ]
        _, (rows, *_) = loop(
            lambda _, items: ([], step(*items[1:], iteration=items[0])),
            [],
            [arange(count // batch), *(x.reshape(-1, batch, x.shape[1:]) for x in batches)],
        )
        longest, features = rows.shape[2], rows.shape[3:]
        check(lengths <= longest, lengths, f"needs results of at most {longest} elements")
        source = rows.reshape(count * longest, features)
        target = zeros((result_size, *features), rows.dtype)
        return sequence_slice(source, target, lengths, arange(count) * longest, offsets)

    body = scope.trace(callback, types, label="callback")
    return scope.apply("packed", whole, inputs, bodies=[body])
