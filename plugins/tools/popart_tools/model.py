"""`popart.Model`: any tensor's value or gradient, from an ONNX model as it was exported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from popart.array import Array
from popart.plugin import (
    GRADIENT,
    Anchor,
    DeclaredType,
    Graph,
    ModelSource,
    NDArray,
    OnnxModel,
    Plan,
    PopartError,
    Session,
    is_float,
)
from popart_tools.batches import Batch, as_batch
from popart_tools.inspection import Inspection, inspect_model
from popart_tools.objective import LOSS, only_float_output


class Model:
    """Runs a model in inference mode. Each new set of input shapes is compiled once."""

    def __init__(self, source: ModelSource, device: str = "cpu") -> None:
        self._session = Session(source, device, takes_weights=not isinstance(source, OnnxModel))

    @property
    def inputs(self) -> dict[str, DeclaredType]:
        return dict(self._session.model.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self._session.model.outputs)

    def inspect(self) -> Inspection:
        """Its inputs, outputs, ops and size, and the weights that are shared or equal."""
        return inspect_model(self._session.model)

    def run(self, inputs: Batch, outputs: str | Iterable[str] | None = None) -> dict[str, Any]:
        """The model's outputs, or else the tensors named in `outputs`.

        A sequence is a list, an empty optional is None, and strings are in arrays of objects.
        """
        names = _names(self._session.model.outputs if outputs is None else outputs)
        return self._session.run(values_plan(names), _as_dict(inputs))

    def gradients(
        self, inputs: Batch, of: str | None = None, wrt: str | Iterable[str] | None = None
    ) -> dict[str, NDArray]:
        """The gradient of the sum of the tensor `of`, for each tensor named in `wrt`.

        By default, of the only floating-point output, for the floating-point inputs.
        """
        if of is None:
            of = only_float_output(self._session.model, "of")
        if wrt is None:
            wrt = [name for name, declared in self.inputs.items() if is_float(declared.dtype)]
        names = _names(wrt)
        if not names:
            raise PopartError("wrt= needs the name of at least one floating-point tensor")
        results = self._session.run(_gradients_plan(of, names), _as_dict(inputs))
        return {name: results[GRADIENT + name] for name in names}


def _as_dict(inputs: Batch) -> Batch:
    return inputs if isinstance(inputs, Mapping) else as_batch(inputs)


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


# A session knows a compiled program by its plan's identity, so equal requests must share a plan.
@lru_cache(maxsize=256)
def values_plan(names: tuple[str, ...]) -> Plan:
    return Plan(dict.fromkeys(names, Anchor()), inference_mode=True)


@lru_cache(maxsize=256)
def _gradients_plan(of: str, names: tuple[str, ...]) -> Plan:
    def add_sum(graph: Graph) -> None:
        value = graph.tensor(of)
        if not is_float(value.dtype):
            raise PopartError(f"of= needs a floating-point tensor, got {value}")
        graph.apply("Loss", Array.sum, [value], outputs=[LOSS])

    anchors = {GRADIENT + name: Anchor() for name in names}
    return Plan(anchors, extend=add_sum, loss=LOSS, inference_mode=True)
