"""What a session is asked to compute."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from popart.definitions.optimizer import Optimizer
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.ir.nodes import Value
from popart.tensor_type import NDArray, TensorType

AnchorKind: TypeAlias = Literal["All", "EveryN", "Final", "Sum"]


@dataclass(frozen=True)
class Anchor:
    """Which of a step's batches a tensor is returned for."""

    kind: AnchorKind = "All"
    period: int = 1

    def check(self, name: str, batches: int) -> None:
        if batches % self.period:
            raise PopartError(
                f"{name!r} is returned every {self.period} batches, but a step has {batches}"
            )


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that decides a compiled program, apart from the model and its input types."""

    anchors: Mapping[str, Anchor]
    """The tensors to return. `Gradient___<name>` is a tensor's gradient."""
    batches_per_step: int = 1
    """With more than one, inputs and the `All` and `EveryN` anchors gain a leading axis."""
    extend: Callable[[Graph], None] | None = None
    """Adds nodes to the imported graph, such as a loss."""
    loss: str | None = None
    optimizer: Optimizer | None = None
    trained: Callable[[Graph, Value], Iterable[str]] | None = None
    """Chooses the weights to train, given the graph and the loss. By default all of them."""
    patterns: Collection[str] | None = None
    """The names of the patterns to apply. None means those that are on by default."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The session options that transforms read."""
    inference_mode: bool = False
    """Whether to take ops such as dropout out of training mode."""
    synthetic: Callable[[str, TensorType], NDArray] | None = None
    """Makes an input's data once. The step then exchanges nothing with the host."""
