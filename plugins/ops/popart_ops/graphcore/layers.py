"""Normalisation, dropout, recurrence and convolution, in the forms that PopART adds to ONNX's."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from popart.array import Array, Random, concatenate, full, pad, sqrt, stack, where
from popart.plugin import Graph, Plan, PopartError, transform
from popart_ops.common import (
    at_least,
    channel_count,
    fitting,
    graphcore_op,
    per_channel,
    ranked,
    remake,
    shaped,
    sliced,
)
from popart_ops.onnx import convolution, dropout, normalisation, recurrent


@graphcore_op(
    "BatchNormalization",
    builder_name="batchnormalization",
    settings=normalisation.batch_norm.settings,
    updates=normalisation.batch_norm.updates,
)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    num_outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    unbiased_variance: int = 0,
) -> list[Array]:
    """As in PyTorch, the running variance is unbiased. PopART saves the flag but ignores it."""
    results = normalisation.batch_norm_by_outputs(
        x, scale, bias, mean, variance, num_outputs=num_outputs, epsilon=epsilon, momentum=momentum
    )
    if num_outputs > 1:
        share = (1 - momentum) / max(x.size // mean.size - 1, 1)
        results[2] = (results[2] + results[4] * share).astype(variance.dtype)
    return results


batch_norm.inference_function = normalisation.batch_norm.inference_function


@graphcore_op("GroupNormalization", builder_name="groupnormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    strided: bool = False,
) -> tuple[Array, Array, Array]:
    """Also gives each group's mean and inverse deviation. `strided` deals channels out in turn."""

    def dealt(values: Array, axis: int, hands: int) -> Array:
        if not strided:
            return values
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        return (
            values.reshape(before, -1, hands, after).moveaxis(axis, axis + 1).reshape(values.shape)
        )

    channels = channel_count(x)
    x = dealt(x, 1, at_least("num_groups", num_groups, 1))
    scale, bias = (dealt(shaped("parameters", v, channels), 0, num_groups) for v in (scale, bias))
    y = normalisation.group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)
    groups = x.reshape(len(x) * num_groups, -1)
    mean = groups.mean(1)
    spread = 1 / sqrt(((groups - mean[:, None]) ** 2).mean(1) + epsilon)
    return dealt(y, 1, channels // num_groups), mean, spread


@transform("StridedGroups", before=["ForwardPatterns"], options=["groupNormStridedChannelGrouping"])
def stride_groups(graph: Graph, plan: Plan) -> None:
    if plan.options.get("groupNormStridedChannelGrouping"):
        graph.unfold(op_type=group_norm.op_type)
        for node in graph.ops_of_type(group_norm.op_type):
            if node.op is group_norm:
                remake(graph, node, node.inputs, node.attrs | {"strided": True})


@graphcore_op("ShapedDropout", builder_name="shapeddropout")
def shaped_dropout(
    x: Array,
    training_mode: Array | None = None,
    *,
    shape: Sequence[int],
    ratio: float = 0.5,
    random: Random,
) -> Array:
    """One mask of `shape` is broadcast over the input."""
    if not 0 <= ratio < 1:
        raise PopartError(f"needs a ratio in [0, 1), got {ratio}")
    ones = fitting("a mask", full(shape, 1, x.dtype), x)
    factor, kept = dropout.dropout(ones, training_mode, ratio=ratio, random=random)
    return x if training_mode is None else where(kept, x * factor, 0)


@transform("TrainingShapedDropout", before=["ForwardPatterns"])
def switch_on_for_training(graph: Graph, plan: Plan) -> None:
    if plan.optimizer and not plan.inference_mode:
        graph.unfold(op_type=shaped_dropout.op_type)
        for node in graph.ops_of_type(shaped_dropout.op_type):
            remake(graph, node, [node.inputs[0], graph.add_constant(np.array(True))], node.attrs)


@graphcore_op("LSTM", builder_name="lstm")
def lstm(
    x: Array,
    weights: Array,
    biases: Array | None = None,
    initial: Array | None = None,
    lengths: Array | None = None,
    *,
    output_full_sequence: bool = True,
) -> tuple[Array, Array]:
    """The gates are forget, input, candidate and output. `initial` stacks h on c."""
    _, batch, features = ranked("an input", x, 3).shape
    size = ranked("weights", weights, 3).shape[2]
    shaped("weights", weights, 4, features + size, size)
    in_onnx_order = 1, 3, 0, 2
    both = concatenate([weights[gate].T for gate in in_onnx_order])[None]
    if biases is not None:
        gates = [shaped("biases", biases, 4, size)[gate] for gate in in_onnx_order]
        biases = pad(concatenate(gates), [(0, 4 * size)])[None]
    h, c = (None, None) if initial is None else shaped("a state", initial, 2, batch, size)[:, None]
    w, r = sliced(both, 2, 0, features), sliced(both, 2, features, None)
    y, last, cell = recurrent.lstm(x, w, r, biases, lengths, h, c)
    return y[:, 0] if output_full_sequence else last[0], cell[0]


def _spread(x: Array, steps: Sequence[int]) -> Array:
    """With zeros between the elements of each spatial axis."""
    for axis, step in enumerate(steps, 2):
        if step > 1:
            spaced = stack([x, *[full(x.shape, 0, x.dtype)] * (step - 1)], axis + 1)
            x = sliced(spaced.reshape(x.shape[:axis], -1, x.shape[axis + 1 :]), axis, 0, 1 - step)
    return x


@graphcore_op("MultiConv", builder_name="multiconv")
def multi_conv(
    *operands: Array | None,
    dilations: Sequence[int] = (),
    in_dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    out_pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    available_memory_proportions: Sequence[float] = (),
    partials_types: Sequence[str] = (),
    plan_type: str = "",
    per_conv_reserved_tiles: int = 0,
    cycle_back_off: float = 0.0,
    enable_conv_dithering: Sequence[int] = (),
    num_outputs: int = 1,
) -> list[Array]:
    """Each convolution's operands and settings come in turn. After `strides` come hints."""
    width = len(operands) // num_outputs
    groups = [[*operands[i * width : (i + 1) * width], None, None] for i in range(num_outputs)]
    axes = sum(x.ndim - 2 for x, *_ in groups if x is not None)
    for name, given, count in (
        *(("dilations", dilations, axes), ("inDilations", in_dilations, axes)),
        *(("pads", pads, 2 * axes), ("outPads", out_pads, 2 * axes), ("strides", strides, axes)),
        ("availableMemoryProportions", available_memory_proportions, num_outputs),
        ("partialsTypes", partials_types, num_outputs),
        ("enableConvDithering", enable_conv_dithering, num_outputs),
    ):
        if len(given) not in (0, count):
            raise PopartError(f"needs {count} values in {name} or none, got {list(given)}")
    settings = list(map(iter, (dilations, in_dilations, strides, pads, out_pads)))
    results = []
    for x, weight, bias, *_ in groups:
        if x is None or weight is None or width > 3:
            raise PopartError("needs data, weights and at most a bias for each convolution")
        rank = x.ndim - 2
        gaps, spacing, steps, before, after = (
            tuple(islice(each, rank * (1 + (i > 2)))) for i, each in enumerate(settings)
        )
        group = channel_count(x) // channel_count(weight)
        y = convolution.conv(
            _spread(x, spacing), weight, strides=steps, dilations=gaps, pads=before, group=group
        )
        y = pad(y, list(zip(after[:rank], after[rank:], strict=True)))
        results.append(y if bias is None else y + per_channel("a bias", bias, y))
    return results
