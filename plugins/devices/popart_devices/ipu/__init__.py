"""The `ipu` device: a number of IPUs for virtual graphs and replicas. It computes on `cpu`."""

from numbers import Integral

from popart.plugin import Device, PopartError, hookimpl
from popart_devices.cpu.device import CpuDevice


class IpuDevice(CpuDevice):
    """The keywords are PopART's. Only `numIPUs` limits a program, and none changes a result."""

    name = "ipu"

    def __init__(
        self,
        *,
        numIPUs: int | str = 1,
        tilesPerIPU: int | str = 0,
        ipuVersion: str = "ipu2",
        compileIPUCode: bool | str = True,
    ) -> None:
        super().__init__()
        if (
            not isinstance(numIPUs, Integral | str)
            or not str(numIPUs).isdecimal()
            or not int(numIPUs)
        ):
            raise PopartError(f"numIPUs must be a whole number of at least 1, got {numIPUs!r}")
        self.ipus = int(numIPUs)


@hookimpl
def popart_devices() -> list[type[Device]]:
    return [IpuDevice]
