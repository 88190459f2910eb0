"""Measures what this machine can do at best: arithmetic, and moving memory, on all its cores."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np
from llvmlite import binding as llvm

_TRIALS = 7


def _loops(lanes: int, chains: int) -> str:
    """`multiply_add` runs independent chains in registers. `sweep` reads and writes memory."""
    vector = f"<{lanes} x float>"
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    return f"""
    declare {fma}({vector}, {vector}, {vector})

    define void @multiply_add(ptr %data, i64 %count, i64 %unused) {{
    entry:
      %factor = load {vector}, ptr %data, align 4
      {each(f"%place# = getelementptr {vector}, ptr %data, i64 #")}
      {each(f"%start# = load {vector}, ptr %place#, align 4")}
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      {each(f"%sum# = phi {vector} [%start#, %entry], [%new#, %loop]")}
      {each(f"%new# = call {fma}({vector} %factor, {vector} %factor, {vector} %sum#)")}
      %next = add i64 %i, 1
      %done = icmp eq i64 %next, %count
      br i1 %done, label %exit, label %loop
    exit:
      {each(f"store {vector} %new#, ptr %place#, align 4")}
      ret void
    }}

    define void @sweep(ptr %data, i64 %count, i64 %passes) {{
    entry:
      br label %pass
    pass:
      %p = phi i64 [0, %entry], [%next_pass, %passed]
      br label %loop
    loop:
      %i = phi i64 [0, %pass], [%next, %loop]
      %place = getelementptr {vector}, ptr %data, i64 %i
      %old = load {vector}, ptr %place
      %new = fneg {vector} %old
      store {vector} %new, ptr %place
      %next = add i64 %i, 1
      %done = icmp eq i64 %next, %count
      br i1 %done, label %passed, label %loop
    passed:
      %next_pass = add i64 %p, 1
      %finished = icmp eq i64 %next_pass, %passes
      br i1 %finished, label %exit, label %pass
    exit:
      ret void
    }}
    """


class Machine:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        self.cores = (
            len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        )
        self._lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
        # Enough to hide the latency of every multiply-add unit, and few enough for the registers.
        self._chains = 24 if features.get("avx512f") or features.get("neon") else 12
        target = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), features.flatten(), opt=3, jit=True
        )
        module = llvm.parse_assembly(_loops(self._lanes, self._chains))
        self._engine = llvm.create_mcjit_compiler(module, target)
        self._engine.finalize_object()

    def __str__(self) -> str:
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = named[1] if named else platform.processor()
        vectors = f"{32 * self._lanes}-bit vectors"
        return f"{self.cores} cores of {name} ({llvm.get_host_cpu_name()}, {vectors})"

    def _best_seconds(self, name: str, vectors: int, count: int, passes: int) -> float:
        """The shortest time in which every core runs a loop on data of its own."""
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        loop = signature(self._engine.get_function_address(name))
        data = [np.ones(vectors * self._lanes + 16, np.float32) for _ in range(self.cores)]
        aligned = [-(-array.ctypes.data // 64) * 64 for array in data]
        times = []
        with ThreadPoolExecutor(self.cores) as pool:
            for _ in range(_TRIALS):
                start = perf_counter()
                list(pool.map(lambda address: loop(address, count, passes), aligned))
                times.append(perf_counter() - start)
        return min(times)

    @cached_property
    def peak_flops(self) -> float:
        count = 20_000_000
        work = 2 * self._lanes * self._chains * count * self.cores
        return work / self._best_seconds("multiply_add", self._chains, count, 0)

    def bandwidth(self, size: int) -> float:
        """Bytes read and written each second, over `size` bytes, which a cache may hold."""
        vector_bytes = 4 * self._lanes
        vectors = max(size // self.cores // vector_bytes, 1)
        passes = max(2**30 // (vectors * vector_bytes), 1)
        moved = 2 * vectors * vector_bytes * passes * self.cores
        return moved / self._best_seconds("sweep", vectors, vectors, passes)
