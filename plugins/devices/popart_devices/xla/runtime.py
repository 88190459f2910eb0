"""State that stays on the accelerator, and one jitted function for each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from popart.plugin import Executable, NDArray, StepProgram, blame
from popart_devices.xla.translation import Failure, Translation

_COMPILER_OPTIONS = {
    # Otherwise XLA drops a cast to half precision that is followed by a cast back.
    "xla_allow_excess_precision": False,
    "xla_gpu_deterministic_ops": True,
}


class Runtime:
    """JAX's 64-bit types are switched on for each call only, as the user may be using JAX too."""

    def __init__(self, platform: str | None, tf32: bool) -> None:
        self.accelerator = jax.local_devices(backend=platform)[0]
        self.precision = "tensorfloat32" if tf32 else "float32"
        self.state: dict[str, jax.Array] = {}

    def upload(self, value: NDArray) -> jax.Array:
        with jax.enable_x64(True):
            # On a CPU, JAX would share the caller's memory.
            uploaded: jax.Array = jax.device_put(np.array(value, order="C"), self.accelerator)
        return uploaded

    def write(self, name: str, value: NDArray) -> None:
        self.state[name] = self.upload(value)

    def read(self, name: str) -> NDArray:
        return np.array(self.state[name], order="C")

    def compile(self, step: StepProgram) -> Executable:
        precision = jax.default_matmul_precision(self.precision)
        place = jax.default_device(self.accelerator)
        with blame("device 'xla'"), jax.enable_x64(True), precision, place:
            return _JittedStep(self, step)


class _JittedStep(Executable):
    def __init__(self, runtime: Runtime, step: StepProgram) -> None:
        self._state, self._updated = runtime.state, step.updated
        self._kept = [name for name in step.state if name not in step.updated]
        self._translation = translation = Translation(step.program)
        # As literals, large constants would be copied and folded during compilation.
        self._constants = [runtime.upload(np.asarray(x.value)) for x in translation.constants]

        def function(old: Any, kept: Any, constants: Any, inputs: Any) -> tuple[Any, Any, Failure]:
            state = dict(zip([*step.updated, *self._kept], [*old, *kept], strict=True))
            arguments = [*(state[name] for name in step.state), *inputs]
            results, failure = translation.trace(arguments, constants)
            new = results[: len(old)]
            if translation.can_fail:
                # The old buffers are donated, so a step that fails has to hand their values back.
                new = [jnp.where(failure.code == 0, x, y) for x, y in zip(new, old, strict=True)]
            return new, results[len(old) :], failure

        inputs = [jax.ShapeDtypeStruct(*x.type) for x in step.program.inputs[len(step.state) :]]
        jitted = jax.jit(function, donate_argnums=0, compiler_options=_COMPILER_OPTIONS)
        self._compiled = jitted.lower(*self._resident(), inputs).compile()

    def _resident(self) -> tuple[list[jax.Array], ...]:
        state = self._state
        return [state[x] for x in self._updated], [state[x] for x in self._kept], self._constants

    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        with blame("device 'xla'"), jax.enable_x64(True):
            new, results, failure = self._compiled(*self._resident(), list(inputs))
            self._state.update(zip(self._updated, new, strict=True))
            # This waits for the step, after which the caller may reuse its inputs.
            code = int(failure.code)
        if code:
            self._translation.report(failure)
        for anchor, result in zip(anchors, results, strict=True):
            anchor[...] = result
