"""Compiles kernels with LLVM, and links them into the process."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from popart_devices.cpu.codegen.cache import KernelCache
from popart_devices.cpu.codegen.kernels import Kernel
from popart_devices.cpu.target import Target, host_target

_library_numbers = count()
# A target machine keeps state while it compiles.
_lock = threading.Lock()


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != host_target().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_kernel(kernel: Kernel) -> bytes:
    """The kernel as an object file. Its IR needs no pass but the one that makes registers."""
    text = f'target triple = "{kernel.target.triple}"\n{kernel.llvm_ir()}'
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(kernel.target)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(
                module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
            )
        code: bytes = machine.emit_object(module)
        return code


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_machine(host_target()))


class Library:
    """The machine code of one program, which is unloaded when this is dropped."""

    def __init__(self, kernels: Iterable[Kernel], target: Target) -> None:
        distinct = {kernel.name: kernel for kernel in kernels}
        builder, stored = llvm.JITLibraryBuilder().add_current_process(), KernelCache(target)
        for name, kernel in distinct.items():
            code = stored.read(name) or stored.write(name, compile_kernel(kernel))
            builder.add_object_img(code).export_symbol(name)
        stored.trim()
        with _lock:
            self._linked = builder.link(_linker(), f"program{next(_library_numbers)}")

    def address(self, kernel: Kernel) -> int:
        return int(self._linked[kernel.name])
