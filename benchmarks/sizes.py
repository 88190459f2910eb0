"""The nine families at sizes drawn at random: odd widths, batches of 1 to 1,024, long sequences."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from functools import partial

from benchmarks.workloads import (
    Workload,
    cnn,
    lstm,
    mlp,
    mobilenet,
    recommender,
    resnet,
    transformer,
)

# Draws that would make a run last much longer than the listed sizes do are made again.
_MOST_FLOPS = 40e9
_LARGEST_INPUT = 1_500_000

Draw = Callable[[int, int], int]


def _transformer(draw: Draw, tokens: int, heads: int, head_width: int) -> Workload:
    family = partial(transformer, tokens, draw(2, 6), heads * head_width, heads)
    length = draw(16, 512)
    return Workload(family, (draw(1, 4096 // length), length), tokens)


def _image(draw: Draw, channels: int, side: int) -> tuple[int, ...]:
    return draw(1, min(1024, _LARGEST_INPUT // (channels * side * side))), channels, side, side


def _candidates(draw: Draw) -> dict[str, Workload]:
    small, large = [draw(16, 256) for _ in range(3)], [draw(200, 2000) for _ in range(3)]
    side, features, items, fields = draw(16, 48), draw(8, 128), draw(10_000, 1_000_000), draw(2, 32)
    widths = sorted(draw(12, 160) for _ in range(6))
    return {
        "mlp-small": Workload(partial(mlp, *small), (draw(1, 1024), small[0])),
        "mlp-mnist": Workload(partial(mlp, *large), (draw(1, 1024), large[0])),
        "cnn-mnist": Workload(
            partial(cnn, side, (1, draw(8, 40), draw(16, 80)), draw(50, 300)), _image(draw, 1, side)
        ),
        "resnet8": Workload(partial(resnet, widths[::2], (1, 2, 2)), _image(draw, 3, draw(24, 64))),
        "mobilenet": Workload(
            partial(mobilenet, widths, (1, 2, 1, 2, 1)), _image(draw, 3, draw(64, 160))
        ),
        "transformer": _transformer(draw, draw(300, 3000), draw(2, 6), draw(16, 64)),
        "lstm": Workload(
            partial(lstm, features, draw(32, 400)), (draw(1, 256), draw(10, 400), features)
        ),
        "recommender": Workload(
            partial(recommender, items, draw(8, 48), fields, (draw(64, 256), draw(32, 128))),
            (draw(1, 1024), fields),
            items,
        ),
        "minilm": _transformer(draw, draw(15_000, 50_000), draw(6, 16), draw(24, 48)),
    }


def random_workloads(seed: int) -> dict[str, Workload]:
    chance = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    chosen = {}
    for name, workload in _candidates(draw).items():
        while workload.flops() > _MOST_FLOPS:
            workload = _candidates(draw)[name]
        sizes = (
            str(workload.family.args).replace(" ", "")
            if isinstance(workload.family, partial)
            else ""
        )
        chosen[f"{name} {sizes} on {'x'.join(map(str, workload.shape))}"] = workload
    return chosen
