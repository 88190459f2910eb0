"""Tells cffi how to build the simulator. `setup.py` runs this."""

from pathlib import Path

from cffi import FFI

_HEADER = Path("plugins/devices/popart_devices/ipu/simulator/simulator.h")

ffi = FFI()
ffi.cdef(_HEADER.read_text())
ffi.set_source(
    "popart_devices.ipu.simulator._simulator",
    f'#include "{_HEADER.name}"',
    sources=[str(_HEADER.with_suffix(".c"))],
    depends=[str(_HEADER)],
    include_dirs=[str(_HEADER.parent)],
    extra_compile_args=["-O3"],
)
