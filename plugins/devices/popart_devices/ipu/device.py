"""The `ipu` device. Values come from `cpu`, and memory and cycles from the simulator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path

from popart.plugin import (
    Graph,
    OutOfMemoryException,
    Plan,
    PopartError,
    StepProgram,
    blame,
    not_found,
)
from popart_devices.cpu.device import CpuDevice
from popart_devices.cpu.runtime.executable import NativeExecutable
from popart_devices.ipu.arithmetic import saturating
from popart_devices.ipu.chips import CHIPS, VERSIONS, Chip
from popart_devices.ipu.report import Profile
from popart_devices.ipu.report.text import fullest_tile, holdings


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

    def profile(self, graph: Graph, plan: Plan, rebuild: Callable[[int], Graph] | None) -> Profile:
        return Profile(graph, plan, self.chip, rebuild)

    def admit(self, graph: Graph, plan: Plan) -> None:
        if not self._checks_memory or (profile := self.profile(graph, plan, None)).fits:
            return
        path = ""
        if folder := (plan.options.get("engineOptions") or {}).get("autoReport.directory"):
            with blame("autoReport.directory"):
                Path(folder).mkdir(parents=True, exist_ok=True)
            profile.save_html(path := str(Path(folder, "profile.html")))
        message = f"Out of memory: {fullest_tile(profile)}. Its largest tensors, in bytes:"
        raise OutOfMemoryException(f"{message}\n{holdings(profile)}", profile, path)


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
