"""The `cpu` device: the state's layout, and the way from a step to an executable."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from popart.plugin import Device, NDArray, PopartError, Shape, StepProgram
from popart_devices.cpu.codegen.compiler import Library
from popart_devices.cpu.expressions import Buffer, Storage
from popart_devices.cpu.lowering.blocks import Block
from popart_devices.cpu.lowering.decomposition import decompose
from popart_devices.cpu.lowering.programs import Lowering
from popart_devices.cpu.lowering.tensors import Tensor, dense
from popart_devices.cpu.lowering.wishes import find_wishes
from popart_devices.cpu.nests import Statement
from popart_devices.cpu.runtime._pool import lib
from popart_devices.cpu.runtime.executable import Arena, NativeExecutable
from popart_devices.cpu.runtime.memory import Constants, laid_out, places_for
from popart_devices.cpu.runtime.table import Table
from popart_devices.cpu.scheduling.fusion import fuse
from popart_devices.cpu.scheduling.stages import calls_in, plan
from popart_devices.cpu.target import Target, default_threads, host_target


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, *, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = default_threads() if threads is None else threads
        if not 1 <= self.threads <= lib.POPART_MOST_THREADS:
            raise PopartError(f"needs 1 to {lib.POPART_MOST_THREADS} threads, got {self.threads}")
        self.target = target or host_target()
        self._state: dict[str, NDArray] = {}
        # The first program to use a tensor chooses its order in memory. Later ones accept it.
        self._orders: dict[str, Shape] = {}
        self._arena, self._constants = Arena(), Constants()

    @property
    def temporary_bytes(self) -> int:
        """The memory planned for activations and other temporaries of the largest program."""
        return self._arena.size

    def write(self, name: str, value: NDArray) -> None:
        if name in self._orders:
            self._state[name][...] = value
        elif _is_uniform(value):
            # Fresh optimizer state is one value repeated, and takes no memory until it is used.
            self._state[name] = np.broadcast_to(np.array(value.flat[0], value.dtype), value.shape)
        else:
            self._state[name] = laid_out(value)

    def read(self, name: str) -> NDArray:
        return self._state[name].copy(order="C")

    def view(self, name: str) -> NDArray:
        view = self._state[name].view()
        view.flags.writeable = False
        return view

    def compile(self, step: StepProgram) -> NativeExecutable:
        statements, arguments = self.lower(step)
        instructions = plan(statements, self.threads, self.target)
        library = Library(
            (call.kernel for call in calls_in(instructions)), self.target, self.threads
        )
        return NativeExecutable(Table(instructions, arguments, library, self.threads), self._arena)

    def lower(self, step: StepProgram) -> tuple[list[Statement], list[Buffer]]:
        """The step as fused statements, and the buffers of its inputs and then its anchors."""
        step = replace(step, program=decompose(step.program))
        program, wishes = step.program, find_wishes(step, self._orders)
        inputs = zip(step.state, program.inputs, strict=False)
        self._settle({name: wishes[var].order for name, var in inputs})
        state = {name: self._tensor(name) for name in step.state}
        streamed = program.inputs[len(state) :] + program.outputs[len(step.updated) :]
        arguments = [
            dense(Buffer(x.dtype, x.type.size, Storage.ARGUMENT), x.shape) for x in streamed
        ]
        given = [*state.values(), *arguments[: len(step.inputs)]]
        returned = [*(state[name] for name in step.updated), *arguments[len(step.inputs) :]]

        lowering = Lowering(Block(self.target, self._constants), program, wishes)
        lowering.values.update(zip(program.inputs, given, strict=True))
        lowering.destinations.update(
            zip(program.outputs, returned[: len(step.updated)], strict=False)
        )
        lowering.run()
        lowering.assign(list(zip(returned, program.outputs, strict=True)))
        return fuse(lowering.block.statements), [tensor.access.buffer for tensor in arguments]

    def _settle(self, orders: Mapping[str, Shape]) -> None:
        """Move state that no program has used yet to where it will stay."""
        fresh = {name: order for name, order in orders.items() if name not in self._orders}
        moved = [
            name
            for name, order in fresh.items()
            if _is_uniform(self._state[name]) or order != tuple(range(len(order)))
        ]
        places = places_for([(self._state[name], fresh[name]) for name in moved])
        for name, place in zip(moved, places, strict=True):
            # Zeros too: Linux gives up on a huge page that is read before it is first written.
            place[...] = self._state[name]
            self._state[name] = place
        self._orders |= fresh

    def _tensor(self, name: str) -> Tensor:
        data = self._state[name]
        buffer = Buffer(data.dtype, data.size, Storage.STATE, data)
        return dense(buffer, data.shape, self._orders[name])


def _is_uniform(data: NDArray) -> bool:
    return data.size > 1 and not any(data.strides)
