"""`popart.KernelProfile`: where the time of a step goes, kernel by kernel."""

from __future__ import annotations

import io
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from popart.array import trace_function
from popart.plugin import FLOAT32, StepProgram, TensorType
from popart_devices.cpu.device import CpuDevice
from popart_devices.cpu.nests import Nest
from popart_devices.cpu.runtime.executable import Recording, recording
from popart_devices.cpu.runtime.memory import laid_out


@dataclass(frozen=True)
class KernelTime:
    """One kernel's share of one run. A kernel in a loop counts all of its iterations."""

    description: str
    nodes: tuple[str, ...]
    """The graph nodes that were fused into it."""
    seconds: float
    """On the thread that took longest."""
    flops: float
    bytes: float
    share_of_peak: float


class KernelProfile:
    """Times every kernel that `cpu` devices run for this thread inside a `with` block."""

    def __init__(self) -> None:
        self._recording = Recording()

    def __enter__(self) -> KernelProfile:
        self._token = recording.set(self._recording)
        return self

    def __exit__(self, *exception: object) -> None:
        recording.reset(self._token)

    @property
    def kernels(self) -> list[KernelTime]:
        """In the order in which they run, averaged over the runs of their program."""
        return list(self._kernels())

    def _kernels(self) -> Iterator[KernelTime]:
        for table, (runs, timings) in self._recording.items():
            seconds: dict[Nest, dict[int, float]] = defaultdict(lambda: defaultdict(float))
            repeats: dict[Nest, float] = {}
            for position, task, nest in table.calls:
                seconds[nest][task] += timings[position] / 1e9 / runs
                repeats[nest] = timings[position + 1] / runs
            for nest, tasks in seconds.items():
                each = 2 if nest.product else sum(x.primitive is not None for x in nest.nodes)
                flops, taken = repeats[nest] * nest.points * each, max(tasks.values())
                peak = _peak_flops() * table.threads
                traffic = repeats[nest] * nest.traffic(nest.sizes)
                share = flops / taken / peak if taken else 0.0
                yield KernelTime(_describe(nest), nest.origins, taken, flops, traffic, share)

    def report(self, most: int = 20) -> str:
        """The slowest kernels, as a table."""
        kernels = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        total = sum(kernel.seconds for kernel in kernels)
        table = RichTable(
            "µs", "of step", "GFLOP/s", "of peak", "GB/s", "Kernel", "Nodes", box=None
        )
        for kernel in filter(lambda kernel: kernel.seconds, kernels[:most]):
            table.add_row(
                f"{kernel.seconds * 1e6:.1f}",
                f"{kernel.seconds / total:.1%}",
                f"{kernel.flops / kernel.seconds / 1e9:.0f}",
                f"{kernel.share_of_peak:.0%}",
                f"{kernel.bytes / kernel.seconds / 1e9:.0f}",
                kernel.description,
                Text(", ".join(kernel.nodes)),
            )
        text = io.StringIO()
        Console(file=text, width=160).print(table)
        return f"{text.getvalue()}{len(kernels)} kernels take {total * 1e6:.1f} µs"

    def __str__(self) -> str:
        return self.report()


def _describe(nest: Nest) -> str:
    def sizes(reduced: bool) -> str:
        return "x".join(str(n) for i, n in enumerate(nest.sizes) if (i in nest.reduced) == reduced)

    kind = "contract" if nest.product else "reduce" if nest.reduced else "map"
    kind = kind if nest.transposed_axis is None else "transpose"
    return f"{kind} {sizes(False) or 1}" + (f" over {sizes(True)}" if nest.reduced else "")


@cache
def _peak_flops() -> float:
    """The best rate of one thread on a matrix product that fits its caches."""
    types = [TensorType(shape, FLOAT32) for shape in [(192, 128), (128, 64), (192, 64)]]
    step = StepProgram(trace_function(lambda x, y: [x @ y], types[:2]), (), ("x", "y"), (), ("z",))
    executable = CpuDevice(threads=1).compile(step)
    x, y, z = (laid_out(np.ones(*each)) for each in types)
    times = []
    for _ in range(200):
        start = time.perf_counter()
        executable.run([x, y], [z])
        times.append(time.perf_counter() - start)
    return 2 * prod(z.shape) * len(y) / min(times)
