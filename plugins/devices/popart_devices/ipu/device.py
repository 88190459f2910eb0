"""The `ipu` device. Values come from `cpu`, and memory and cycles from the simulator."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral

from popart.plugin import PopartError, StepProgram, not_found
from popart_devices.cpu.device import CpuDevice
from popart_devices.cpu.runtime.executable import NativeExecutable
from popart_devices.ipu.arithmetic import saturating
from popart_devices.ipu.chips import CHIPS, VERSIONS, Chip


class IpuDevice(CpuDevice):
    """The keywords are PopART's, apart from `chip` and `checkMemory`. 0 tiles means all."""

    name = "ipu"

    def __init__(
        self,
        *,
        numIPUs: int | str = 1,
        tilesPerIPU: int | str | None = 0,
        ipuVersion: str | None = None,
        chip: str | None = None,
        checkMemory: bool = True,
        compileIPUCode: bool | str = True,
        syncPattern: str = "full",
        gatewayMode: bool | str = False,
    ) -> None:
        super().__init__()
        self.ipus = _count("numIPUs", numIPUs, 1, 1024)
        whole = _choose_chip(chip, ipuVersion)
        tiles = _count("tilesPerIPU", tilesPerIPU or 0, 0, whole.tiles)
        self.chip = replace(whole, tiles=tiles or whole.tiles)
        self.properties = {
            "ipuVersion": whole.version,
            "tilesPerIPU": self.chip.tiles,
            "numWorkerContexts": whole.workers,
        }
        self._checks_memory = checkMemory

    def compile(self, step: StepProgram) -> NativeExecutable:
        return super().compile(replace(step, program=saturating(step.program)))


def _count(key: str, value: object, least: int, most: int) -> int:
    is_whole = isinstance(value, Integral | str) and str(value).isdecimal()
    if not is_whole or not least <= int(str(value)) <= most:
        raise PopartError(f"{key} must be a whole number from {least} to {most}, got {value!r}")
    return int(str(value))


def _choose_chip(name: str | None, version: str | None) -> Chip:
    if version is not None and version not in VERSIONS:
        raise not_found("ipuVersion", str(version), VERSIONS)
    name = VERSIONS[version or "ipu2"] if name is None else str(name).lower()
    if name not in CHIPS:
        raise not_found("chip", name, CHIPS)
    if version not in (None, CHIPS[name].version):
        raise PopartError(f"the chip {name!r} is an {CHIPS[name].version}, got {version!r}")
    return CHIPS[name]
