"""What a session can say of its program without running it. The device does the predicting."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from popart.errors import PopartError, not_found
from popart.tensor_type import TensorType

if TYPE_CHECKING:
    from popart.ir.graph import Graph
    from popart.session import Session
    from popart.specialisation import Specialisation


class Reports:
    """Goes before the session class among the bases."""

    _session: Session
    _compiled: Specialisation

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile now, or raise `OutOfMemoryException` if the program does not fit the device."""
        self._session.device.admit(self._compiled.graph, self._compiled.plan)
        super().prepareDevice(loadEngine)  # type: ignore[misc]

    @cached_property
    def _profile(self) -> Any:
        compiled = self._compiled
        return self._session.device.profile(compiled.graph, compiled.plan, self._with_batch)

    def _with_batch(self, batch: int) -> Graph:
        types = {x: self._compiled.graph.tensor(x).type for x in self._session.model.inputs}
        if not any(each.shape for each in types.values()):
            raise PopartError("none of its inputs has an axis")
        resized = {
            name: TensorType((batch, *shape[1:]) if shape else (), dtype)
            for name, (shape, dtype) in types.items()
        }
        return self._session.specialise(self._compiled.plan, resized).graph

    def profile(self) -> Any:
        """The predicted time and memory of one `run` on IPUs. PopART has no such method."""
        return self._profile

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        return str(self._profile)

    def getCycleCount(self, id: str = "") -> int:
        """Of one `run`. With an id such as "inner_ipu_0", those in which that IPU works."""
        profile = self._profile
        inner = {f"inner_ipu_{ipu}": ipu for ipu in range(len(profile.tile_memory))}
        if id and id not in inner:
            raise not_found("cycle counter", id, inner)
        return int(profile.busy_cycles(inner[id]) if id else profile.cycles)
