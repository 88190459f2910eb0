"""From LLVM IR to an object file. It also runs as a script, so it imports nothing of ours."""

from __future__ import annotations

import pickle
import sys
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

lock = threading.Lock()
"""A target machine keeps state while it compiles."""


@cache
def target_machine(triple: str, processor: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        processor, features, opt=2, reloc="pic", codemodel="small"
    )


def object_file(text: str, triple: str, processor: str, features: str) -> bytes:
    """The IR is already vectorised and hoisted, and needs only the pass that makes registers."""
    text = f'target triple = "{triple}"\n{text}'
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = target_machine(triple, processor, features)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            tuning = llvm.create_pipeline_tuning_options()
            passes.run(module, llvm.create_pass_builder(machine, tuning))
        code: bytes = machine.emit_object(module)
        return code


if __name__ == "__main__":
    texts, *processor = pickle.load(sys.stdin.buffer)
    pickle.dump([object_file(text, *processor) for text in texts], sys.stdout.buffer)
