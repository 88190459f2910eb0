"""What a session is asked to compute."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from popart.definitions.optimizer import Optimizer
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.ir.nodes import Value
from popart.processes import ALONE, Ranks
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
    extend: Callable[[Graph], object] | None = None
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
    ranks: Ranks = ALONE
    """The processes that combine their gradients."""
    ipus: int | None = None
    """How many IPUs the device has. None means as many as are asked for."""
    share: str | None = None
    """A float32 scalar that weighs each micro-batch in a mean of the gradients, whatever the
    options say. The tensor `MeanLoss___` is then the mean of the loss."""
    compensated: bool = False
    """Whether float32 state keeps what an update of a half-precision weight rounds away."""
    anchors_follow_updates: bool = False
    """Whether an anchored variable is read after its update, if each micro-batch has one."""

    @property
    def micro_batches(self) -> int:
        """For each update. With more than one, the arrays gain an axis after that of batches."""
        return int(self.options.get("accumulationFactor", 1))

    @property
    def replicas(self) -> int:
        """In this process. With more than one, the arrays gain a last leading axis."""
        return int(self.options.get("replicatedGraphCount", 1))

    @property
    def pipelined(self) -> bool:
        return bool(self.options.get("enablePipelining"))

    @property
    def parts(self) -> int:
        """How many micro-batches go into an update, over all replicas and ranks."""
        return self.micro_batches * self.replicas * self.ranks.count
