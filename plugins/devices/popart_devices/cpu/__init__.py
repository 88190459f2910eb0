"""The `cpu` device: generates vectorised LLVM IR for a whole step, and runs it on a thread pool."""

from popart.plugin import Device, hookimpl
from popart_devices.cpu.device import CpuDevice


@hookimpl
def popart_devices() -> list[type[Device]]:
    return [CpuDevice]
