"""Choosing a device. Each session makes its own instance of the device that it is given."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from popart.api.enums import (
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from popart.definitions.device import Device
from popart.errors import PopartError
from popart.registry import registry

_IPU = "ipu"
# PopART's models and simulators have this many tiles unless they are told otherwise.
_TOY_TILES = 4
# The simulated machine has 64 IPUs. As on a real one, the ids number them singly, then in pairs...
_GROUPS = [range(first, first + 2**n) for n in range(7) for first in range(0, 64, 2**n)]


@dataclass(eq=False)
class DeviceInfo:
    """A device plugin's name and options. No hardware is reserved, so attaching always works."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    type: DeviceType = DeviceType.Cpu
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    isAttached: bool = True
    id: int = 0

    def create(self) -> Device:
        return registry.device(self.name, **self.options)

    @property
    def numIpus(self) -> int:
        return int(self.options.get("numIPUs", 1))

    @property
    def tilesPerIPU(self) -> int:
        return int(self.create().properties.get("tilesPerIPU", 1))

    tilesPerIpu = tilesPerIPU

    @property
    def numWorkerContexts(self) -> int:
        return int(self.create().properties.get("numWorkerContexts", 1))

    @property
    def ipuVersion(self) -> str:
        return str(self.create().properties.get("ipuVersion", self.name))

    @property
    def version(self) -> str:
        return f"simulated {self.ipuVersion}" if self.name == _IPU else self.name

    @property
    def driverIds(self) -> list[int]:
        return list(_GROUPS[self.id]) if self.type is DeviceType.Ipu else [0]

    def attach(self) -> bool:
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def _checked(info: DeviceInfo) -> DeviceInfo:
    info.create()  # So that a wrong name or option is reported where it was written.
    return info


def _ipu(kind: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    if not registry.has_device(_IPU):
        raise PopartError(
            f"a device of type {kind.name} needs the device plugin {_IPU!r}, which is not "
            "installed; createCpuDevice() runs the same programs"
        )
    return _checked(DeviceInfo(_IPU, dict(options), kind))


def _model(kind: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    """Without a `chip` it is PopART's toy, which runs a program that would not fit."""
    toy = {} if "chip" in options else {"tilesPerIPU": _TOY_TILES, "checkMemory": False}
    return _ipu(kind, {**toy, **options})


@cache
def _say_simulated() -> None:
    logging.getLogger("popart").warning(
        "popart: the IPUs on offer are simulated: values are computed on this processor, "
        "and cycles and memory are predictions"
    )


def _offer(id: int, tiles: int | None, connection: DeviceConnectionType) -> DeviceInfo:
    info = _ipu(DeviceType.Ipu, {"numIPUs": len(_GROUPS[id]), "tilesPerIPU": tiles})
    info.id, info.connectionType, info.isAttached = id, connection, False
    _say_simulated()
    return info


def _acquired(info: DeviceInfo) -> DeviceInfo:
    if info.connectionType is DeviceConnectionType.Never:
        raise PopartError(
            "acquiring a device needs the connection type Always or OnDemand, got Never; "
            "use createOfflineIPUDevice"
        )
    info.isAttached = info.connectionType is DeviceConnectionType.Always
    return info


def _ids(ipus: int) -> list[int]:
    return [id for id, group in enumerate(_GROUPS) if len(group) == ipus]


class DeviceManager:
    def createDevice(self, name: str, **options: Any) -> DeviceInfo:
        """Any registered device, such as "reference". PopART has no such method."""
        return _checked(DeviceInfo(name, options))

    def createCpuDevice(self) -> DeviceInfo:
        return self.createDevice("cpu")

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _model(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _model(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        info = _ipu(DeviceType.OfflineIpu, opts)
        info.connectionType, info.isAttached = DeviceConnectionType.Never, False
        return info

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return self.createOfflineIPUDevice(deviceInfo.options)

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        """`system` starts with an IPU version, as in "ipu2" or "ipu21:POD16"."""
        version = re.split("[:_-]", system.lower())[0]
        return self.createOfflineIPUDevice({"ipuVersion": version, "numIPUs": numIpus})

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        if not (ids := _ids(numIpus)):
            raise PopartError(f"numIpus must be a power of two up to 64, got {numIpus!r}")
        return _acquired(_offer(ids[0], tilesPerIpu, connectionType))

    def tryAcquireAvailableDevice(
        self, numIpus: int = 1, *arguments: Any, **keywords: Any
    ) -> DeviceInfo | None:
        """Like `acquireAvailableDevice`, but None if there is no such device."""
        exists = registry.has_device(_IPU) and _ids(numIpus)
        return self.acquireAvailableDevice(numIpus, *arguments, **keywords) if exists else None

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        if id not in range(len(_GROUPS)):
            raise PopartError(f"a device's id must be from 0 to {len(_GROUPS) - 1}, got {id!r}")
        return _acquired(_offer(id, 0, connectionType))

    def tryAcquireDeviceById(self, id: int, *arguments: Any, **keywords: Any) -> DeviceInfo | None:
        exists = registry.has_device(_IPU) and id in range(len(_GROUPS))
        return self.acquireDeviceById(id, *arguments, **keywords) if exists else None

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        if deviceType is DeviceType.Cpu:
            return [self.createCpuDevice()]
        if not registry.has_device(_IPU):
            return []
        if deviceType is not DeviceType.Ipu:
            return [_ipu(deviceType, {"numIPUs": numIpus, "tilesPerIPU": tilesPerIPU})]
        return [_offer(id, tilesPerIPU, connectionType) for id in _ids(numIpus)]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """A hint: attaching never waits."""
