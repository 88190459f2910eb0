"""The workloads in JAX, from the same weights: one jitted step, channels last, state donated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor, nn

from benchmarks.workloads import LEARNING_RATE, Batch, LastState, Mean, Residual, SelfAttention

Tensors = dict[str, Array]
# From the weights, the running statistics, which it updates in place, and an input.
Layer = Callable[[Tensors, Tensors, Array], Array]

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class _Translator:
    """Turns PyTorch modules into functions, and gathers their weights in JAX's layouts."""

    def __init__(self) -> None:
        self.weights: Tensors = {}
        self.statistics: Tensors = {}

    def _keep(self, tensor: Any, group: Tensors | None = None) -> str:
        assert isinstance(tensor, Tensor)
        group = self.weights if group is None else group
        group[key := str(len(group))] = jnp.array(tensor.detach().numpy())
        return key

    def layer(self, module: nn.Module) -> Layer:
        match module:
            case nn.Sequential():
                layers = [self.layer(each) for each in module]
                return lambda w, s, x: reduce(lambda x, layer: layer(w, s, x), layers, x)
            case Residual():
                body, shortcut = self.layer(module.body), self.layer(module.shortcut)
                return lambda w, s, x: body(w, s, x) + shortcut(w, s, x)
            case nn.Linear():
                return self._linear(module.weight, module.bias)
            case nn.Embedding():
                table = self._keep(module.weight)
                return lambda w, s, x: w[table][x]
            case nn.Conv2d():
                return self._convolution(module)
            case nn.BatchNorm2d() | nn.LayerNorm():
                return self._normalisation(module)
            case SelfAttention():
                return self._attention(module)
            case LastState():
                return self._lstm(module.lstm)
        return lambda w, s, x: _without_weights(module, x)

    def _linear(self, weight: Any, bias: Any) -> Layer:
        matrix, offset = self._keep(weight.T), self._keep(bias)
        # As a plain matrix product: XLA is slower at the gradient of a batched one.
        return lambda w, s, x: (x.reshape(-1, x.shape[-1]) @ w[matrix] + w[offset]).reshape(
            *x.shape[:-1], -1
        )

    def _convolution(self, module: nn.Conv2d) -> Layer:
        kernel = self._keep(module.weight.permute(2, 3, 1, 0))
        bias = None if module.bias is None else self._keep(module.bias)

        def convolve(w: Tensors, s: Tensors, x: Array) -> Array:
            pad, stride = module.kernel_size[0] // 2, module.stride[0]
            if module.groups > 1:
                y = _depthwise(x, w[kernel], stride)
            elif not pad:
                y = x[:, ::stride, ::stride] @ w[kernel][0, 0]
            else:
                layouts = "NHWC", "HWIO", "NHWC"
                y = lax.conv_general_dilated(
                    x, w[kernel], module.stride, [(pad, pad)] * 2, dimension_numbers=layouts
                )
            return y if bias is None else y + w[bias]

        return convolve

    def _normalisation(self, module: nn.BatchNorm2d | nn.LayerNorm) -> Layer:
        scale, shift = self._keep(module.weight), self._keep(module.bias)
        running = []
        if isinstance(module, nn.BatchNorm2d):
            running = [self._keep(x, self.statistics) for x in module.buffers() if x.ndim]

        def normalise(w: Tensors, s: Tensors, x: Array) -> Array:
            axes = (0, 1, 2) if running else -1
            mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
            for key, present in zip(running, (mean, variance), strict=False):
                s[key] = 0.9 * s[key] + 0.1 * present.ravel()
            return (x - mean) * lax.rsqrt(variance + module.eps) * w[scale] + w[shift]

        return normalise

    def _attention(self, module: SelfAttention) -> Layer:
        project, merge = self.layer(module.project), self.layer(module.merge)

        def attend(w: Tensors, s: Tensors, x: Array) -> Array:
            heads = project(w, s, x).reshape(*x.shape[:2], 3, module.heads, -1)
            query, key, value = heads.transpose(2, 0, 3, 1, 4)
            mixed = jax.nn.softmax(query @ key.mT * query.shape[-1] ** -0.5) @ value
            return merge(w, s, mixed.transpose(0, 2, 1, 3).reshape(x.shape))

        return attend

    def _lstm(self, module: nn.LSTM) -> Layer:
        project = self._linear(module.weight_ih_l0, module.bias_ih_l0)
        recur = self._linear(module.weight_hh_l0, module.bias_hh_l0)

        def run(w: Tensors, s: Tensors, x: Array) -> Array:
            def cell(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], None]:
                enter, forget, candidate, leave = jnp.split(given + recur(w, s, state[0]), 4, -1)
                memory = lax.logistic(forget) * state[1] + lax.logistic(enter) * jnp.tanh(candidate)
                return (lax.logistic(leave) * jnp.tanh(memory), memory), None

            start = jnp.zeros((len(x), module.hidden_size))
            return lax.scan(cell, (start, start), project(w, s, x.swapaxes(0, 1)))[0][0]

        return run


def _depthwise(x: Array, kernel: Array, stride: int) -> Array:
    """A sum of shifted products, because XLA's grouped convolution is slow on a CPU."""
    size, (_, height, width, _) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
    terms = [
        padded[:, i : i + height : stride, j : j + width : stride] * kernel[i, j, 0]
        for i, j in product(range(size), repeat=2)
    ]
    return reduce(jnp.add, terms)


def _without_weights(module: nn.Module, x: Array) -> Array:
    match module:
        case nn.Identity():
            return x
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.ReLU6():
            return jax.nn.relu6(x)
        case nn.GELU():
            return jax.nn.gelu(x, approximate=False)
        case nn.MaxPool2d(kernel_size=2):
            batch, height, width, channels = x.shape
            x = x[:, : height // 2 * 2, : width // 2 * 2]
            return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))
        case nn.Flatten():
            return (x.transpose(0, 3, 1, 2) if x.ndim == 4 else x).reshape(len(x), -1)
        case Mean():
            return x.mean([axis - (x.ndim == 4) for axis in module.axes])
    raise NotImplementedError(f"{module} has no JAX version")


def training_step(module: nn.Module) -> Callable[[Batch], float]:
    translator = _Translator()
    model = translator.layer(module)

    def loss_of(weights: Tensors, statistics: Tensors, x: Array, labels: Array) -> Any:
        statistics = dict(statistics)
        logits = model(weights, statistics, x.transpose(0, 2, 3, 1) if x.ndim == 4 else x)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
        return -picked.mean(), statistics

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: Array, labels: Array) -> Any:
        weights, statistics, first, second, count = state
        differentiated = jax.value_and_grad(loss_of, has_aux=True)
        (loss, statistics), gradients = differentiated(weights, statistics, x, labels)
        first = {k: BETA1 * first[k] + (1 - BETA1) * g for k, g in gradients.items()}
        second = {k: BETA2 * second[k] + (1 - BETA2) * g * g for k, g in gradients.items()}
        rate, correction = LEARNING_RATE / (1 - BETA1**count), lax.rsqrt(1 - BETA2**count)
        weights = {
            k: w - rate * first[k] / (jnp.sqrt(second[k]) * correction + EPSILON)
            for k, w in weights.items()
        }
        return (weights, statistics, first, second, count + 1), loss

    moments = [jax.tree.map(jnp.zeros_like, translator.weights) for _ in range(2)]
    state = translator.weights, translator.statistics, *moments, jnp.float32(1)

    def step(batch: Batch) -> float:
        nonlocal state
        state, loss = update(state, batch["x"], batch["labels"])
        return float(loss)

    return step
