"""Compiles the kernels that the cache lacks, and links a program's kernels into the process."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from popart_devices.cpu.codegen import machine_code
from popart_devices.cpu.codegen.cache import KernelCache
from popart_devices.cpu.codegen.kernels import Kernel
from popart_devices.cpu.target import Target, host_target

# Starting a worker takes about as long as compiling eight kernels.
_KERNELS_PER_WORKER = 16

_library_numbers = count()


def _processor(target: Target) -> tuple[str, str, str]:
    return target.triple, target.processor, target.features


def compile_kernel(kernel: Kernel) -> bytes:
    return machine_code.object_file(kernel.llvm_ir(), *_processor(kernel.target))


def _compile_in_worker(kernels: Sequence[Kernel]) -> list[bytes]:
    """llvmlite holds one lock for everything, so only other processes can compile meanwhile."""
    request = pickle.dumps([[each.llvm_ir() for each in kernels], *_processor(kernels[0].target)])
    command = [sys.executable, "-P", "-S", machine_code.__file__]
    environment = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])}
    try:
        reply = subprocess.run(
            command, input=request, env=environment, capture_output=True, check=True
        ).stdout
        compiled: list[bytes] = pickle.loads(reply)
    except (OSError, subprocess.CalledProcessError):
        return list(map(compile_kernel, kernels))  # A sandbox may not let us start one.
    return compiled


def _compile_all(kernels: Sequence[Kernel], threads: int) -> dict[Kernel, bytes]:
    workers = min(threads, len(kernels) // _KERNELS_PER_WORKER)
    # Where Python is embedded, `sys.executable` is the program that embeds it.
    if workers < 2 or not Path(sys.executable or "").name.startswith("python"):
        return {kernel: compile_kernel(kernel) for kernel in kernels}
    # Dealt out by size, so that the shares take about as long.
    ordered = sorted(kernels, key=lambda each: (bool(each.nest.product), len(each.nest.nodes)))
    shares = [ordered[first::workers] for first in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        replies = zip(shares, pool.map(_compile_in_worker, shares), strict=True)
        return {kernel: code for pair in replies for kernel, code in zip(*pair, strict=True)}


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(machine_code.target_machine(*_processor(host_target())))


class Library:
    """The machine code of one program, which is unloaded when this is dropped."""

    def __init__(self, kernels: Iterable[Kernel], target: Target, threads: int) -> None:
        distinct, stored = {kernel.name: kernel for kernel in kernels}, KernelCache(target)
        codes = {name: stored.read(name) for name in distinct}
        missing = [distinct[name] for name, code in codes.items() if code is None]
        for kernel, compiled in _compile_all(missing, threads).items():
            stored.write(kernel.name, compiled)
            codes[kernel.name] = compiled
        stored.trim()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, code in codes.items():
            builder.add_object_img(code).export_symbol(name)
        with machine_code.lock:
            self._linked = builder.link(_linker(), f"program{next(_library_numbers)}")

    def address(self, kernel: Kernel) -> int:
        return int(self._linked[kernel.name])
