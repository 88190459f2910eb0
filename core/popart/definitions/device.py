"""What a device has to provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from popart.primitives import Program
from popart.tensor_type import NDArray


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

    @abstractmethod
    def write(self, name: str, value: NDArray) -> None:
        """Create or overwrite a state tensor with a copy of `value`. Its type never changes."""

    @abstractmethod
    def read(self, name: str) -> NDArray:
        """A C-contiguous copy of a state tensor."""

    @abstractmethod
    def compile(self, step: StepProgram) -> Executable:
        """Every tensor in `step.state` has been written before this is called."""
