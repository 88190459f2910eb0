"""`PyStepIOCallback`, which asks for a step's arrays one micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from popart import feeds
from popart.api.buffers import check_destination, check_shape, deliver
from popart.errors import PopartError
from popart.specialisation import Specialisation
from popart.tensor_type import NDArray, TensorType


def _parts(whole: NDArray, part: TensorType) -> NDArray:
    return whole.reshape(prod(whole.shape[: whole.ndim - len(part.shape)]), *part.shape)


@dataclass
class PyStepIOCallback:
    """Each is called for every micro-batch and replica: inputs before the step, anchors after."""

    input_callback: Callable[[str, bool], Any]
    input_complete_callback: Callable[[str], None]
    output_callback: Callable[[str], NDArray]
    output_complete_callback: Callable[[str], None]

    def run(self, compiled: Specialisation, broadcast: Collection[str]) -> None:
        graph, plan = compiled.graph, compiled.plan
        inputs = {name: np.empty(*each) for name, each in compiled.input_types.items()}
        anchors = {name: np.empty(*each) for name, each in compiled.anchor_types.items()}
        for index in range(plan.batches_per_step * plan.micro_batches * plan.replicas):
            for name, whole in inputs.items():
                type = graph.inputs[name].type
                parts = _parts(whole, type)
                if name in broadcast and index % plan.replicas:
                    parts[index] = parts[index - 1]
                    continue
                if (given := self.input_callback(name, False)) is None:
                    raise PopartError(f"the input callback must give {type} for {name!r}, got None")
                data = feeds.as_array(name, given)
                check_shape(name, data.shape, type, len(type.shape))
                deliver(name, data, parts[index, ...])
                self.input_complete_callback(name)
        compiled.run(list(inputs.values()), list(anchors.values()))
        for name, whole in anchors.items():
            type = graph.anchors[name].value.type
            for part in _parts(whole, type):
                destination = self.output_callback(name)
                check_destination(name, destination, type, len(type.shape))
                deliver(name, part, destination)
                self.output_complete_callback(name)
