"""Dropout."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from popart.array import Array, Random, full, where
from popart.plugin import BOOL, Graph, NDArray, Plan, PopartError, op, transform
from popart_ops.common import remake, single
from popart_ops.onnx.random import seeded


@op("Dropout", since=10)
def dropout(
    x: Array,
    training_mode: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    random: Random,
) -> tuple[Array, Array]:
    if training_mode is None or training_mode.is_always(False) or ratio == 0:
        return x, full(x.shape, True, BOOL)
    if not 0 < ratio < 1:
        raise PopartError(f"needs a ratio in [0, 1), got {ratio}")
    kept = seeded(random, seed).bits(x.shape) >= int(ratio * 2**32)
    y = where(kept, x * (1 / (1 - ratio)), 0)
    if training_mode.is_always(True):
        return y, kept
    active = single("training_mode", training_mode)
    return where(active, y, x), kept | ~active


@dropout.for_inference
def _keep_everything(node: NodeProto, constant: Callable[[NDArray], str]) -> None:
    del node.input[2:]


@op("Dropout")
def dropout_with_numeric_mask(
    x: Array,
    training_mode: Array | None = None,
    *,
    ratio: float = 0.5,
    is_test: bool = False,
    random: Random,
) -> tuple[Array, Array]:
    y, kept = dropout(x, None if is_test else training_mode, ratio=ratio, random=random)
    return y, kept.astype(x.dtype)


@transform("TrainingDropout", before=["ForwardPatterns"])
def switch_on_for_training(graph: Graph, plan: Plan) -> None:
    """Until opset 12 a Dropout has no `training_mode`, and drops whenever it is being trained."""
    if plan.optimizer is None or plan.inference_mode or graph.opsets.get(dropout.domain, 1) >= 12:
        return
    graph.unfold(op_type=dropout.op_type)
    for node in graph.ops_of_type(dropout.op_type):
        if node.op in (dropout, dropout_with_numeric_mask):
            remake(graph, node, [node.inputs[0], graph.add_constant(np.array(True))], node.attrs)
