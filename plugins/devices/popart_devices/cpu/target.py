"""The processor that code is generated for."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from popart.plugin import DType, PopartError

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    processor: str
    features: str
    vector_bytes: int
    registers: int
    cache_bytes: int = 1 << 20
    """The private cache of one core. Blocks and panels are sized to stay in it."""
    handover_cycles: int = 2000
    """The cost of giving a task to another thread, and learning that it is done."""
    longest_sum: int = 256 * 256
    """The most terms that one lane of one kernel adds up. Rounding errors grow with it."""

    def lanes(self, dtype: DType) -> int:
        """Narrow types use as many lanes as float32, which they are mostly mixed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("avx512f"):
        vector_bytes, registers = 64, 32
    elif features.get("avx"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 16 if triple.startswith("x86") else 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def default_threads() -> int:
    """`POPART_THREADS`, or else the processors that affinity and a container's quota allow."""
    if requested := os.environ.get("POPART_THREADS"):
        if not requested.isdecimal():
            raise PopartError(f"POPART_THREADS needs a whole number, got {requested!r}")
        return int(requested)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = Path("/sys/fs/cgroup/cpu.max")
    limit, period = quota.read_text().split() if quota.exists() else ("max", "")
    return min(allowed or 1, 256 if limit == "max" else math.ceil(int(limit) / int(period)))
