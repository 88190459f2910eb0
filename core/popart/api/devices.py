"""Choosing a device. Each session makes its own instance of the device that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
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


@dataclass(eq=False)
class DeviceInfo:
    """A device plugin's name and options. No hardware is reserved, so attaching always works."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    type: DeviceType = DeviceType.Cpu
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    isAttached: bool = True

    def create(self) -> Device:
        return registry.device(self.name, **self.options)

    @property
    def numIpus(self) -> int:
        return int(self.options.get("numIPUs", 1))

    def attach(self) -> bool:
        self.isAttached = True
        return True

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


class DeviceManager:
    def createDevice(self, name: str, **options: Any) -> DeviceInfo:
        """Any registered device, such as "reference". PopART has no such method."""
        return _checked(DeviceInfo(name, options))

    def createCpuDevice(self) -> DeviceInfo:
        return self.createDevice("cpu")

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _ipu(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _ipu(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _ipu(DeviceType.OfflineIpu, opts)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        tiles = {"tilesPerIPU": tilesPerIpu} if tilesPerIpu else {}
        info = _ipu(DeviceType.Ipu, {"numIPUs": numIpus, **tiles})
        info.connectionType = connectionType
        return info

    def tryAcquireAvailableDevice(self, *arguments: Any, **keywords: Any) -> DeviceInfo | None:
        """Like `acquireAvailableDevice`, but None if there is no such device."""
        installed = registry.has_device(_IPU)
        return self.acquireAvailableDevice(*arguments, **keywords) if installed else None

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
        found = self.tryAcquireAvailableDevice(numIpus, tilesPerIPU, pattern, connectionType)
        return [found] if found else []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """A hint: attaching never waits."""
