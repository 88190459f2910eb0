"""The `ipu` device: says whether a program fits Graphcore's IPUs, and how fast it runs there."""

from popart.plugin import Device, hookimpl
from popart_devices.ipu.device import IpuDevice


@hookimpl
def popart_devices() -> list[type[Device]]:
    return [IpuDevice]
