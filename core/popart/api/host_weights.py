"""The host's copy of the weights and of the optimizer's state."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from popart import feeds, names
from popart.api.buffers import check_destination, check_shape, deliver
from popart.errors import PopartError, PopartWarning, quoted
from popart.ir.graph import Graph
from popart.onnx_io.model import OnnxModel
from popart.session import Session
from popart.tensor_type import NDArray, TensorType


class HostWeights:
    """What the device held at the last transfer, and what the user has written over it since."""

    def __init__(self, session: Session, graph: Graph) -> None:
        self._session = session
        variables = {name: x for name, x in graph.variables.items() if x.is_weight or x.owner}
        self.state_names = [name for name, each in variables.items() if each.owner]
        saved = {x: session.saved_state[x] for x in self.state_names if x in session.saved_state}
        session.write(saved)
        # So that dropout goes on where it stopped. It moves with a model, but not with weights.
        draws = session.optimizer is not None and names.RANDOM_SEED in graph.variables
        self.random_state = [names.RANDOM_SEED] if draws else []
        session.write(
            {x: session.saved_state[x] for x in self.random_state if x in session.saved_state}
        )
        self._transferred = {name: each.initial for name, each in variables.items()} | saved
        self._optimizer = session.optimizer
        self._changing = {name for name, each in variables.items() if each.updated}
        self._written: dict[str, NDArray] = {}
        self.device_has_run = False
        """Whether a step has run since the last transfer."""

    def from_device(self) -> None:
        self._transferred = {name: self._session.read(name) for name in self._transferred}
        self._optimizer, self._written, self.device_has_run = self._session.optimizer, {}, False

    def to_device(self) -> None:
        session = self._session
        if self.device_has_run and self._changing:
            # State may fold in the hyperparameters and the weights that it was read with. Putting
            # it back under those, and changing them afterwards, lets the optimizer correct it.
            present = session.optimizer
            if self._optimizer:
                session.update_optimizer(self._optimizer)
            session.write(self._transferred)
            if present:
                session.update_optimizer(present)
        self.device_has_run = False
        if self._written:
            session.write(self._written)
            self.from_device()

    def read(self, destinations: Mapping[str, NDArray]) -> None:
        held = self._transferred | self._written
        found = {x: held[x] if x in held else self._session.read(x) for x in destinations}
        for name, data in found.items():
            check_destination(name, destinations[name], TensorType.of(data), data.ndim)
        stale = [name for name in found if name in self._changing and name not in self._written]
        if stale and self.device_has_run:
            message = f"the host's {quoted(stale[:3])} predate the last run; call weightsToHost()"
            warnings.warn(message, PopartWarning, stacklevel=3)
        for name, data in found.items():
            deliver(name, data, destinations[name])

    def write(self, values: Mapping[str, Any]) -> None:
        """Takes all of `values`, or none if one does not fit."""
        checked = {}
        for name, data in values.items():
            array = feeds.as_array(name, data)
            if expected := self._session.state_types.get(name):
                check_shape(name, array.shape, expected, len(expected.shape))
                array = array.reshape(expected.shape)
            checked[name] = self._session.check_state(name, array).copy()
        self._written |= checked

    def reset(self, model: OnnxModel, ignore_unknown: bool) -> None:
        own = self._session.model.initializers

        def matters(name: str, data: NDArray) -> bool:
            if name in self._transferred:
                return True
            if name == names.RANDOM_SEED:
                return name in self.random_state
            if name in own:  # It is compiled in, so writing it is an error unless it is the same.
                return own[name].shape != data.shape or own[name].tobytes() != data.tobytes()
            return not ignore_unknown

        self.write({name: x for name, x in model.initializers.items() if matters(name, x)})

    def check_sent(self) -> None:
        if self._written:
            raise PopartError(
                f"the new values of {quoted(list(self._written)[:3])} are not on the device yet; "
                "call weightsFromHost() to keep them, or weightsToHost() to drop them"
            )
