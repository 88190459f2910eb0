"""From the id of a measurement to its workload, and to the simulator's figure for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import popart
from popart.plugin import FLOAT16, FLOAT32, Anchor, Graph, Optimizer, Plan, Session, registry
from popart_devices.ipu.chips import Chip
from popart_devices.ipu.planner.partition import Product, multiply_cycles
from popart_devices.ipu.planner.products import MULTIPLY
from popart_devices.ipu.prediction import Prediction
from popart_devices.ipu.simulator import Instruction, Kind, Spread, simulate
from popart_devices.ipu.validation import networks
from popart_devices.ipu.validation.networks import Network

KERNEL, MATMUL, MODEL, FIT, OTHER = "kernels", "matmuls", "ResNet-50, BERT", "fit", "not scored"
_BASE, _LARGE = (0,) * 12, (0,) * 24
_STEPS = {
    "qkv": (729, 1152, 3456),
    "qk": (729, 72, 729, 16),
    "pv": (729, 729, 72, 16),
    "proj": (729, 1152, 1152),
    "up": (729, 1152, 4304),
    "down": (729, 4304, 1152),
}
# Sequence length, micro-batch, global batch, replicas, and how many layers each IPU has.
_TRAINING = {
    "base-128": (128, 32, 65536, 4, (0, 4, 4, 4)),
    "base-512": (512, 8, 16384, 4, (0, 4, 4, 4)),
    "large-squad": (384, 4, 256, 2, (2, 3, 3, 3, 3, 3, 3, 4)),
    "large-128-pod16": (128, 8, 65536, 4, (3, 7, 7, 7)),
    "large-128-pod64": (128, 8, 65536, 16, (3, 7, 7, 7)),
}


@dataclass(frozen=True)
class Workload:
    family: str
    predict: Callable[[Chip], float]


def _finished(
    net: Network,
    *,
    host: bool = False,
    proportion: float = 0.6,
    optimizer: Optimizer | None = None,
    **settings: Any,
) -> tuple[Graph, Plan]:
    choices = {"partialsType": "half", "availableMemoryProportion": str(proportion)}
    options = popart.SessionOptions(matmulOptions=choices, convolutionOptions=choices, **settings)
    plan = Plan(
        {net.output: Anchor()},
        extend=net.adopt_weights,
        loss=net.output if optimizer else None,
        optimizer=optimizer,
        options=vars(options),
        synthetic=None if host else networks.zeros,
    )
    session = Session(net.model(with_weights=False))
    return session.specialise(plan, net.inputs | net.weights).graph, plan


@lru_cache(maxsize=32)
def _inference(
    build: Callable[..., None], precision: str, *sizes: Any, **settings: Any
) -> tuple[Graph, Plan]:
    quarter = {"fp8": "all", "w8": "weights"}.get(precision, "")
    build(net := Network(FLOAT32 if precision == "fp32" else FLOAT16, quarter), *sizes)
    return _finished(net, **settings)


def _simulated(
    family: str, figure: Callable[[Prediction], float], *arguments: Any, **settings: Any
) -> Workload:
    return Workload(family, lambda x: figure(Prediction(*_inference(*arguments, **settings), x)))


def _rate(
    fit: str | None, family: str, amount: float, *arguments: Any, **settings: Any
) -> Workload:
    if fit:
        return _simulated(FIT, lambda x: x.fits, *arguments, **settings)
    return _simulated(family, lambda x: amount / x.seconds, *arguments, **settings)


def _op_seconds(prediction: Prediction, op_type: str) -> float:
    return sum(x.cycles for x in prediction.ops if x.name == op_type) / prediction.chip.hertz


def _kernel(rows: str) -> Workload:
    def predict(chip: Chip) -> float:
        product = Product(1, int(rows), 16, 16, 2, 2)
        cycles = int(multiply_cycles(product, chip, 1, product.rows, 16, 16))
        step = Instruction(Kind.SUPERSTEP, work=Spread(0, cycles, cycles * chip.tiles))
        seconds = simulate(chip, 1, [step]).cycles / chip.hertz
        return 512 * product.rows * chip.tiles / seconds / 1e12

    return Workload(KERNEL, predict)


def _matmul(fit: str | None, precision: str, size: str, rows: str) -> Workload:
    """The square operand is the weight. Only the product is timed, and not keeping its result."""
    k, n = int(size), int(rows)
    arguments = networks.matmul, precision, n, k, k
    if fit:
        return _rate(fit, FIT, 0, *arguments)
    return _simulated(MATMUL, lambda x: 2e-12 * n * k * k / _op_seconds(x, "MatMul"), *arguments)


def _resnet(fit: str | None, precision: str, data: str, batch: str) -> Workload:
    tiles = {"syn": 0, "io": 32, "bench": 32, "byte": 64}[data]
    arguments = int(batch), networks.resnet50, precision, int(batch)
    return _rate(fit, OTHER if tiles else MODEL, *arguments, host=bool(tiles), numIOTiles=tiles)


def _squad(fit: str | None, precision: str, fused: str | None, batch: str) -> Workload:
    sizes = int(batch), 256, _BASE, bool(fused)
    return _rate(fit, MODEL, int(batch), networks.bert, precision, *sizes)


def _bert(size: str, batch: str) -> Workload:
    layers, proportion = (_BASE, 0.4) if size == "base" else (_LARGE, 0.15)
    arguments = networks.bert, "fp16", int(batch), 128, layers
    return _rate(None, MODEL, int(batch), *arguments, proportion=proportion)


def _step(name: str, precision: str) -> Workload:
    def multiplying(prediction: Prediction) -> float:
        return float(sum(x["compute"] for step, x in prediction.steps() if step.label == MULTIPLY))

    return _simulated(OTHER, multiplying, networks.matmul, precision, *_STEPS[name])


def _vision(precision: str, metric: str) -> Workload:
    figures: dict[str, Callable[[Prediction], float]] = {
        "cycles": lambda x: x.cycles,
        "mem-mean": lambda x: float(x.tile_memory.mean()),
        "mem-max": lambda x: float(x.tile_memory.max()),
    }
    return _simulated(OTHER, figures[metric], networks.vision_transformer, precision)


def _softmax() -> Workload:
    def build(net: Network) -> None:
        net.add("Softmax", net.input((16, 729, 736)))

    return _simulated(OTHER, lambda x: x.ops[0].compute, build, "fp16")


def _sum(count: str) -> Workload:
    def build(net: Network) -> None:
        net.add("ReduceSum", net.input((int(count),)))

    return _simulated(OTHER, lambda x: 1e6 * x.seconds, build, "fp32")


def _bert_training(name: str) -> Workload:
    length, batch, whole, replicas, layers = _TRAINING[name]

    def predict(chip: Chip) -> float:
        places = [ipu for ipu, count in enumerate(layers) for _ in range(count)]
        networks.bert(net := Network(FLOAT16), batch, length, places)
        networks.add_loss(net)
        storage = popart.TensorStorage.OnChip if "squad" in name else popart.TensorStorage.OffChip
        finished = _finished(
            net,
            host=True,
            proportion=0.28,
            optimizer=registry.optimizer("adam" if "squad" in name else "lamb")(learning_rate=1e-4),
            enablePipelining=True,
            virtualGraphMode=popart.VirtualGraphMode.Manual,
            autoRecomputation=popart.RecomputationType.Pipeline,
            enableGradientAccumulation=True,
            accumulationFactor=whole // (batch * replicas),
            replicatedGraphCount=replicas,
            optimizerStateTensorLocationSettings=popart.TensorLocationSettings(storage),
        )
        return whole / Prediction(*finished, chip).seconds

    return Workload(OTHER, predict)


def _cnn_training(data: str) -> Workload:
    def predict(chip: Chip) -> float:
        networks.small_cnn(net := Network(FLOAT32))
        networks.add_loss(net)
        optimizer = registry.optimizer("sgd")(learning_rate=0.1, momentum=0.9)
        return (
            16 / Prediction(*_finished(net, host=data == "io", optimizer=optimizer), chip).seconds
        )

    return Workload(OTHER, predict)


_RULES: Mapping[str, Callable[..., Workload]] = {
    r"amp-n(\d+)": _kernel,
    r"(fit-)?mm-(?:loop-|plot-)?(fp\d+)-(\d+)-(\d+)": _matmul,
    r"(fit-)?rn50-(fp\d+)-(syn|io)-b(\d+)": _resnet,
    r"rn50-bench-b(\d+)": lambda batch: _resnet(None, "fp16", "bench", batch),
    r"rn50-byte-(fp\d+)-b(\d+)": lambda precision, batch: _resnet(None, precision, "byte", batch),
    r"(fit-)?bertsquad-(fp\d+)(gelu)?-b(\d+)": _squad,
    r"bert-(base|large)-s128-b(\d+)": _bert,
    r"step-(\w+)-(fp\d+)": _step,
    r"step-softmax": _softmax,
    r"vit27-(\w+)-(cycles|mem-\w+)": _vision,
    r"train-bert-(.*)": _bert_training,
    r"train-cnn-(\w+)": _cnn_training,
    r"mk1-reduce-(\d+)": _sum,
}


def workload(id: str) -> Workload | None:
    """None for a row that is no ONNX program, or whose source says too little to rebuild it."""
    matches = ((re.fullmatch(pattern, id), rule) for pattern, rule in _RULES.items())
    return next((rule(*match.groups()) for match, rule in matches if match), None)
