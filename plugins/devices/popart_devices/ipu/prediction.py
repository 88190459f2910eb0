"""What the simulator found, by tile, by op and by pipeline stage."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from popart.plugin import Graph, NDArray, Plan, PopartError, blame, collection_paused
from popart_devices.ipu.chips import Chip
from popart_devices.ipu.planner.graphs import map_graph
from popart_devices.ipu.planner.steps import Step
from popart_devices.ipu.planner.tensors import RELAYOUT
from popart_devices.ipu.simulator import Kind, simulate

FORMAT_VERSION = 1
_MARGINAL = 0.8
_LARGEST_BATCH = 1 << 20
_UNBACKED = {
    Kind.COLLECTIVE: "collectives",
    Kind.HOST: "host I/O",
    Kind.REMOTE: "streaming memory",
    Kind.LINK: "copies between IPUs",
}
_MEMORY = Kind.RESERVE, Kind.ALLOCATE, Kind.RELEASE


@dataclass(frozen=True)
class Cost:
    """Cycles over the whole step. Different IPUs may spend theirs at the same time."""

    name: str
    compute: float
    exchange: float
    sync: float
    measured: bool
    """False if no measurement of hardware backs it."""

    @property
    def cycles(self) -> float:
        return self.compute + self.exchange + self.sync


class Prediction:
    """One `run` of a program on simulated IPUs. With replicas, the IPUs are those of one."""

    def __init__(
        self, graph: Graph, plan: Plan, chip: Chip, rebuild: Callable[[int], Graph] | None = None
    ) -> None:
        self.chip, self.plan, self._rebuild = chip, plan, rebuild
        with collection_paused():
            self.mapped = map_graph(graph, plan, chip)
        self.outcome = simulate(self.mapped.chip, self.mapped.ipus, self.mapped.instructions)
        self.cycles = round(self.outcome.cycles)
        self.seconds = self.outcome.cycles / chip.hertz
        self.always_live: NDArray = self.outcome.tiles["reserved"]
        self.tile_memory: NDArray = self.always_live + self.outcome.tiles["peak"]
        """The most bytes in use, by IPU and tile."""
        self.fits = bool(self.tile_memory.max() <= chip.tile_bytes)

    @property
    def verdict(self) -> str:
        if not self.fits:
            return "does not fit"
        return "marginal" if self.tile_memory.max() > _MARGINAL * self.chip.tile_bytes else "fits"

    @property
    def fullest_tile(self) -> tuple[int, int]:
        """Its IPU and its number there."""
        return divmod(int(self.tile_memory.argmax()), self.mapped.chip.tiles)

    def largest_tensors(self, count: int = 8) -> list[tuple[str, int]]:
        """What the fullest tile holds at its peak, with the bytes of each there."""
        ipu, tile = self.fullest_tile
        at = self.outcome.tiles["peak_at"][ipu, tile]
        sizes: Counter[str] = Counter()
        for each in self.mapped.buffers:
            if each.ipu == ipu and (each.always_live or each.first <= at < each.last):
                sizes[each.name] += each.spread.on(tile, self.mapped.chip.tiles)
        return (+sizes).most_common(count)

    def steps(self) -> Iterator[tuple[Step, Any]]:
        """Each step that takes time, with the simulator's record of it."""
        mapped = self.mapped
        for each, step, record in zip(
            mapped.instructions, mapped.steps, self.outcome.records, strict=True
        ):
            if step and not step.end and each.kind not in _MEMORY:
                yield step, record

    def _costs(self, name_of: Callable[[Step], str]) -> list[Cost]:
        totals: defaultdict[tuple[str, bool], NDArray] = defaultdict(lambda: np.zeros(3))
        for step, record in self.steps():
            unbacked = _UNBACKED.get(step.instruction.kind)
            key = unbacked or name_of(step), not unbacked
            totals[key] += record["compute"], record["exchange"], record["sync"]
        costs = (Cost(name, x[0], x[1], x[2], known) for (name, known), x in totals.items())
        return sorted(costs, key=lambda each: -each.cycles)

    @cached_property
    def ops(self) -> list[Cost]:
        """By op type, dearest first. Changes of layout, the least certain, are a line apart."""
        return self._costs(lambda x: x.node.op_type if x.node and x.label != RELAYOUT else x.label)

    @cached_property
    def nodes(self) -> list[Cost]:
        return self._costs(lambda x: repr(x.node) if x.node else x.label)

    @property
    def unmeasured(self) -> list[str]:
        """The parts of this prediction that no measurement backs."""
        return [each.name for each in self.ops if not each.measured]

    def busy_cycles(self, ipu: int) -> int:
        records = (record for step, record in self.steps() if step.instruction.ipu == ipu)
        return round(sum(x["compute"] + x["exchange"] + x["sync"] for x in records))

    @property
    def bubble(self) -> float | None:
        """The share of the pipeline's time in which its busiest IPU waits. None without one."""
        if not len(events := self.outcome.events):
            return None
        busy = np.bincount(events["ipu"], (events["end"] - events["start"]) * events["repeats"])
        kinds = [each.kind for each in self.mapped.instructions]
        whole = self.outcome.records[kinds.index(Kind.PIPELINE)]
        return float(1 - busy.max() / (whole["end"] - whole["start"]))

    def largest_batch(self) -> int:
        """The longest first axis that the inputs can have, or 0 if not even 1 fits.

        Plans change with the batch, so near the limit some neighbours may be on the other side.
        """
        if (rebuild := self._rebuild) is None:
            raise PopartError("the largest batch needs a model whose inputs have a batch axis")

        def fits(batch: int) -> bool:
            with blame(f"the model must work with a batch of {batch}"):
                return Prediction(rebuild(batch), self.plan, self.chip).fits

        return largest(fits)

    def as_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        ipu, tile = self.fullest_tile
        return {
            "format_version": FORMAT_VERSION,
            "chip": self.chip.name,
            "ipus": self.mapped.ipus,
            "replicas": self.plan.replicas,
            "cycles": self.cycles,
            "seconds": self.seconds,
            "fits": self.fits,
            "verdict": self.verdict,
            "tile_capacity": self.chip.tile_bytes,
            "most_tile_bytes": self.tile_memory.max(1).tolist(),
            "mean_tile_bytes": self.tile_memory.mean(1).tolist(),
            "fullest_tile": {"ipu": ipu, "tile": tile, "holds": dict(self.largest_tensors())},
            "bubble": self.bubble,
            "ops": [asdict(each) for each in self.ops],
            "unmeasured": self.unmeasured,
        }


def largest(fits: Callable[[int], bool]) -> int:
    """Doubles and then bisects, so it assumes that memory grows with the batch."""
    low, high = 0, 1
    while high <= _LARGEST_BATCH and fits(high):
        low, high = high, 2 * high
    while high - low > 1 and low < _LARGEST_BATCH:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
