"""Tells cffi how to build the thread pool. `setup.py` runs this."""

from pathlib import Path

from cffi import FFI

_FOLDER = Path("plugins/devices/popart_devices/cpu/runtime")

ffi = FFI()
ffi.cdef((_FOLDER / "pool.h").read_text())
ffi.set_source(
    "popart_devices.cpu.runtime._pool",
    '#include "pool.h"',
    sources=[str(_FOLDER / "pool.c")],
    depends=[str(_FOLDER / "pool.h")],
    include_dirs=[str(_FOLDER)],
    extra_compile_args=["-O2", "-pthread"],
    extra_link_args=["-pthread"],
)
