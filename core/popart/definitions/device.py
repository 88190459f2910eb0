"""What a device has to provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from popart.errors import PopartError
from popart.primitives import Program
from popart.tensor_type import NDArray

if TYPE_CHECKING:
    from popart.ir.graph import Graph
    from popart.plan import Plan


class OutOfMemoryException(PopartError):
    """A program does not fit its device. `profile` is what `Device.profile` says of it."""

    def __init__(self, message: str, profile: Any = None, path: str = "") -> None:
        super().__init__(message)
        self.profile, self._path = profile, path

    def getSummaryReport(self) -> str:
        return str(self.profile or self)

    def getProfilePath(self) -> str:
        """The report that was written, if the engine option `autoReport.directory` is set."""
        return self._path


@dataclass(frozen=True)
class StepProgram:
    """One `run`, as a pure function from (`state`, `inputs`) to (`updated` state, `anchors`)."""

    program: Program
    state: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    updated: tuple[str, ...] = ()
    anchors: tuple[str, ...] = ()


class Executable(ABC):
    @abstractmethod
    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        """Read `inputs`, fill `anchors` and update the state.

        The arrays are C-contiguous, have the program's types and do not overlap. When a check
        fails, this raises `PopartError`, and the update that failed has changed no state.
        """


class Device(ABC):
    """Holds one session's state by name, and compiles steps that all share it.

    A session makes its own instance, passing the user's device options as keywords, and never
    calls it from two threads at once.
    """

    name: ClassVar[str]
    ipus: int | None = None
    """How many IPUs there are for virtual graphs and replicas. None sets no limit."""
    properties: Mapping[str, Any] = {}
    """What `DeviceInfo` tells of the hardware, such as `tilesPerIPU`."""

    @abstractmethod
    def write(self, name: str, value: NDArray) -> None:
        """Create or overwrite a state tensor with a copy of `value`. Its type never changes."""

    @abstractmethod
    def read(self, name: str) -> NDArray:
        """A C-contiguous copy of a state tensor."""

    def view(self, name: str) -> NDArray | None:
        """A state tensor without a copy, if it is in the host's memory. `compile` may move it."""
        return None

    @abstractmethod
    def compile(self, step: StepProgram) -> Executable:
        """Every tensor in `step.state` has been written before this is called."""

    def admit(self, graph: Graph, plan: Plan) -> None:
        """Raise `OutOfMemoryException` if the finished graph is known not to fit."""
        return

    def profile(self, graph: Graph, plan: Plan, rebuild: Callable[[int], Graph] | None) -> Any:
        """Predict a step's time and memory. `rebuild` makes the graph for another batch size."""
        raise PopartError(
            f"a profile needs a device that models hardware, got {self.name!r}; "
            'use DeviceManager().createIpuModelDevice({"chip": "bow"})'
        )
