"""`cpu` against `reference` on random primitive programs.

The data are small whole numbers, and each step keeps them so. Sums are then exact in any order,
so the two devices have to agree in every element, with no tolerance.
"""

import operator
import os
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from popart import array as xp
from popart import primitives as p
from popart.array import Array

EXAMPLES = int(os.environ.get("POPART_TEST_EXAMPLES", "100"))
SIZES = [0, *[1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 33, 64, 70] * 3]
LARGEST = 60_000


def random_shape(chance, rank=None):
    rank = chance.randint(0, 4) if rank is None else rank
    while np.prod(shape := [chance.choice(SIZES) for _ in range(rank)]) > LARGEST:
        pass
    return tuple(shape)


def small(x):
    return xp.fmod(x, 5)


class Generator:
    """Grows a program. Run again with the same seed, it asks for the same inputs."""

    def __init__(self, seed, supply):
        self.chance, self.supply = random.Random(seed), supply
        self.dtype = self.chance.choice([np.float32] * 5 + [np.float64, np.int32, np.int64])
        self.made = []

    def like(self, shape):
        """A tensor of that shape: an earlier one, a constant, or an input in a random layout."""
        chance = self.chance
        earlier = [x for x in self.made if x.shape == tuple(shape)]
        if earlier and chance.random() < 0.6:
            return chance.choice(earlier)
        order = (
            chance.sample(range(len(shape)), len(shape))
            if chance.random() < 0.5
            else range(len(shape))
        )
        data = np.random.default_rng(chance.getrandbits(32)).integers(
            -3, 4, [shape[i] for i in order]
        )
        source = xp.asarray if chance.random() < 0.15 else self.supply
        return source(np.asarray(data, self.dtype)).transpose(np.argsort(order))

    def indices(self, shape, size):
        data = np.random.default_rng(self.chance.getrandbits(32)).integers(-size, size, shape)
        return self.supply(np.asarray(data))

    def grow(self, x, steps):
        for _ in range(steps):
            self.made.append(x)
            x = self.chance.choice(self.made[-3:])
            step = self.chance.choice(ANY_RANK + WITH_AXES * bool(x.ndim))
            result = step(self, x)
            x = x if result is None or result.size > 4 * LARGEST else result
        return x

    def binary(self, x):
        other = self.like([1 if self.chance.random() < 0.25 else size for size in x.shape])
        function = self.chance.choice(
            [operator.add, operator.sub, xp.maximum, xp.minimum, operator.mul]
        )
        result = function(x, other)
        return small(result) if function in (operator.mul, operator.add, operator.sub) else result

    def unary(self, x):
        through = self.chance.choice([np.int8, np.float16, np.float64, np.bool_, np.int64])
        functions = [operator.neg, abs, xp.sign, lambda x: x.astype(through).astype(x.dtype)]
        return self.chance.choice(functions)(x)

    def select(self, x):
        condition = (x < self.like(x.shape)) ^ (self.like(x.shape[1:]) == 1)
        return xp.where(condition, x, self.like(x.shape))

    def reshape(self, x):
        factors, rest = [], x.size
        for factor in range(2, 72):
            while rest > 1 and rest % factor == 0:
                factors.append(factor)
                rest //= factor
        shape = [1] * self.chance.randint(1, 4)
        for factor in [*factors, rest]:
            shape[self.chance.randrange(len(shape))] *= factor
        return x.reshape(shape)

    def broadcast(self, x):
        x = x.expand_dims(self.chance.randint(0, x.ndim)) if x.ndim < 5 else x
        return x.broadcast_to(self.chance.randint(1, 5) if size == 1 else size for size in x.shape)

    def transpose(self, x):
        return x.transpose(self.chance.sample(range(x.ndim), x.ndim))

    def count(self, x):
        return small(x + xp.positions(x, self.chance.randrange(x.ndim), x.dtype))

    def slice(self, x):
        def part(size):
            start, stop = sorted(self.chance.randint(0, size) for _ in range(2))
            step = self.chance.choice([1, 1, 2, 3])
            return self.chance.choice(
                [slice(None), slice(None, None, -step), slice(start, stop + 1, step)]
            )

        return x[tuple(map(part, x.shape))]

    def pad(self, x):
        widths = [(self.chance.randint(0, 2), self.chance.randint(0, 2)) for _ in x.shape]
        return xp.pad(x, widths, self.chance.choice([0, 0, 2]))

    def add_pads(self, x):
        other, size = self.like(x.shape), x.shape[-1]
        shift = self.chance.choice([size, size + 1, size // 2])
        return small(xp.pad(x, [(0, shift)]) + xp.pad(other, [(shift, 0)]))

    def concatenate(self, x):
        axis, shape = self.chance.randrange(x.ndim), list(x.shape)
        shape[axis] = self.chance.choice([0, 1, 3, shape[axis]])
        return xp.concatenate([x, self.like(shape), -x][: self.chance.randint(2, 3)], axis)

    def reduce(self, x):
        axes = self.chance.sample(range(x.ndim), self.chance.randint(1, x.ndim))
        choices = [Array.sum, Array.sum] + [Array.max, Array.min] * bool(x.size)
        function = self.chance.choice([*choices, lambda x, *how: xp.sign(x).prod(*how)])
        result = small(function(x, axes, True))
        return self.chance.choice([result, result.squeeze(axes), small(x - result)])

    def contract(self, x):
        left = "abcdefghijkl"[: x.ndim]
        shared = self.chance.sample(left, self.chance.randint(1, min(x.ndim, 3)))
        summed = shared[: self.chance.randint(len(shared) > 1, len(shared))] or shared
        fresh = list("yz"[: self.chance.choice([0, 1, 1, 1, 2])])
        sizes = dict(
            zip([*left, *fresh], x.shape + random_shape(self.chance, len(fresh)), strict=True)
        )
        right = self.chance.sample(shared + fresh, len(shared + fresh))
        result = [letter for letter in sizes if letter not in summed]
        self.chance.shuffle(result)
        if (
            np.prod(list(sizes.values())) > 200 * LARGEST
            or np.prod([sizes[each] for each in right]) > LARGEST
        ):
            return None
        other = self.like([sizes[letter] for letter in right])
        return small(xp.contract(x, left, other, "".join(right), "".join(result)))

    def windows(self, x):
        rank = self.chance.randint(1, min(x.ndim, 2))
        sizes, strides, dilations = (
            [self.chance.randint(1, n) for _ in range(rank)] for n in (3, 3, 2)
        )
        strides = sizes if self.chance.random() < 0.3 else strides
        if x.ndim > 4 or any(np.greater(p.window_spans(sizes, dilations), x.shape[-rank:])):
            return None
        seen = xp.windows(x, sizes, strides, dilations)
        if self.chance.random() < 0.5:
            return seen.max(range(-rank, 0))
        return small(xp.overlap_add(seen * self.like(seen.shape), x.shape, strides, dilations))

    def convolve(self, x):
        if not 3 <= x.ndim <= 5 or not x.shape[1] or x.size > LARGEST:
            return None
        chance, rank = self.chance, x.ndim - 2
        groups = chance.choice([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
        kernel, strides, dilations = (
            tuple(chance.randint(1, n) for _ in range(rank)) for n in (3, 3, 2)
        )
        if chance.random() < 0.25:
            strides, dilations = kernel, (1,) * rank
        pads = tuple((chance.randint(0, 2), chance.randint(0, 2)) for _ in range(rank))
        weight = (
            groups * chance.choice([1, 3, 16] if groups < 3 else [1, 2]),
            x.shape[1] // groups,
            *kernel,
        )
        geometry = p.Convolution(x.shape, weight, strides, dilations, pads, groups)
        if any(np.greater(p.window_spans(kernel, dilations), geometry.padded)):
            return None
        primitive, other = chance.choice(
            [(p.CONVOLVE, weight), (p.CONVOLVE_WEIGHT_GRADIENT, geometry.output), (None, weight)]
        )
        if primitive is None:
            return small(
                xp.convolve_transposed(self.like(geometry.output), self.like(weight), geometry)
            )
        return small(xp.bind(primitive, x, self.like(other), geometry=geometry))

    def index(self, x):
        axis = self.chance.randrange(x.ndim)
        if not x.shape[axis]:
            return None
        shape = [self.chance.choice([1, size]) for size in x.shape]
        shape[axis] = self.chance.choice([0, 1, 2, 9])
        indices = self.indices(shape, x.shape[axis])
        taken = xp.take_along_axis(x, indices, axis)
        combine = self.chance.choice(["take", "take", None, p.ADD, p.MAXIMUM])
        if combine == "take":
            return taken
        return small(xp.put_along_axis(x, indices, self.like(taken.shape), axis, combine))

    def scan(self, x):
        axis = self.chance.randrange(x.ndim)
        return self.chance.choice([small(xp.cumsum(x, axis)), xp.cumprod(xp.sign(x), axis)])

    def sort(self, x):
        return xp.take_along_axis(x, xp.argsort(x), -1) if x.size else None

    def branch(self, x):
        def chosen():
            made, self.made = self.made, list(self.made)
            result = self.binary(x)
            self.made = made
            return [result]

        return xp.branch(self.like(()) > 0, chosen, [x])[0]

    def loop(self, x):
        item = x.shape[1:]
        carried, outside = [self.like(item), self.like(item)], self.like(item)
        weight = self.like(item[-1:] * 2) if item and item[-1] < 80 else None

        def body(carried, items):
            made, self.made = self.made, [*carried, *items, outside]
            mixed = self.select(
                self.binary(carried[0] if weight is None else small(carried[0] @ weight))
            )
            results = [self.grow(items[0], 2), carried[0]]
            self.made = made
            return [carried[1], mixed], results

        last, stacks = xp.loop(body, carried, [x], reverse=self.chance.random() < 0.5)
        return self.chance.choice([*last, *stacks])


ANY_RANK = [
    getattr(Generator, name)
    for name in ["binary", "binary", "unary", "select", "reshape", "broadcast"]
]
WITH_AXES = [
    getattr(Generator, name)
    for name in (
        *("transpose", "transpose", "count", "slice", "pad", "add_pads", "concatenate", "reduce"),
        *("reduce", "contract", "contract", "windows", "convolve", "convolve", "index", "loop"),
        *("scan", "sort", "branch"),
    )
]


def random_program(seed):
    """A function, its inputs, and its state, which it reads and then updates."""

    def build(supply):
        generator = Generator(seed, supply)
        shape = random_shape(generator.chance)
        state = [
            supply(
                np.full(shape, start, generator.dtype)
                + np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(generator.dtype) % 3
            )
            for start in (-1, 0)
        ]
        generator.made += [*state, generator.like(shape)]
        last = generator.grow(generator.made[-1], generator.chance.randint(1, 10))
        generator.made.append(last)
        updated = [generator.like(shape), generator.binary(state[0])]
        return [*updated, last, generator.chance.choice(generator.made)]

    arrays = []

    def collect(data):
        arrays.append(np.asarray(data))
        return Array(p.Var(xp.asarray(data).type))

    def function(*traced):
        remaining = iter(traced)
        return build(lambda data: next(remaining))

    xp.trace_function(lambda: build(collect), [])
    return function, arrays[2:], arrays[:2]


@pytest.mark.parametrize(
    ("lanes", "threads", "toy"),
    [(4, 3, True), (8, 1, True), (8, 2, False), (16, 2, False), (16, 5, True)],
)
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**32))
def test_cpu_agrees_with_reference(agree, lanes, threads, toy, seed):
    agree(
        *random_program(f"{seed} {lanes} {threads}"), steps=2, lanes=lanes, threads=threads, toy=toy
    )
