"""The `xla` device: hands each step to XLA through JAX, for GPUs and TPUs."""

from __future__ import annotations

from importlib.util import find_spec

from popart.plugin import Device, Executable, NDArray, PopartError, StepProgram, hookimpl


class XlaDevice(Device):
    """`platform` is one of JAX's, such as "cpu". `tf32` lets float32 products lose precision."""

    name = "xla"

    def __init__(self, *, platform: str | None = None, tf32: bool = False) -> None:
        if find_spec("jax") is None:
            raise PopartError("needs JAX, which open-popart's extra 'xla' installs")
        # Imported only now, so that plugins can be listed without starting JAX.
        from popart_devices.xla.runtime import Runtime

        self._runtime = Runtime(platform, tf32)

    def write(self, name: str, value: NDArray) -> None:
        self._runtime.write(name, value)

    def read(self, name: str) -> NDArray:
        return self._runtime.read(name)

    def compile(self, step: StepProgram) -> Executable:
        return self._runtime.compile(step)


@hookimpl
def popart_devices() -> list[type[Device]]:
    return [XlaDevice]
