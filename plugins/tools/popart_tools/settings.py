"""What a trainer makes of its session options, its device and the way that it was started."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import popart
from popart.plugin import ALONE, FLOAT16, Device, OnnxModel, PopartError, Ranks, quoted, registry

# What PopART's sessions do for themselves, and no transform does.
_SESSION_ONLY = (
    *("compilationProgressLogger", "compilationProgressTotal", "compileEngine"),
    *("constantWeights", "disableOptimizerStateTensorStreams", "syntheticDataMode"),
)


def choose_options(
    options: popart.SessionOptions | None, model: OnnxModel, loss_scaling: float | str | None
) -> dict[str, Any]:
    """The options for transforms to read."""
    if isinstance(loss_scaling, str) and loss_scaling != "auto":
        raise PopartError(f"loss_scaling must be a number or 'auto', got {loss_scaling!r}")
    # Without a scale, small float16 gradients become zero and nothing says so.
    is_float16 = any(data.dtype == FLOAT16 for data in model.initializers.values())
    is_automatic = loss_scaling == "auto" or (loss_scaling is None and is_float16)
    if options is None and not is_automatic:
        return {}
    defaults = popart.SessionOptions()
    options = defaults if options is None else options
    if not isinstance(options, popart.SessionOptions):
        raise PopartError(f"options= needs a popart.SessionOptions, got {options!r}")
    if changed := [x for x in _SESSION_ONLY if getattr(options, x) != getattr(defaults, x)]:
        raise PopartError(f"Trainer does not support these session options: {quoted(changed)}")
    options = copy.deepcopy(options)
    if is_automatic:
        scaling = replace(options.automaticLossScalingSettings, enabled=True)
        options.automaticLossScalingSettings = scaling
    options.check(training=True)
    return vars(options)


def choose_ranks(distributed: bool, options: dict[str, Any]) -> Ranks:
    if not distributed and options.get("enableDistributedReplicatedGraphs"):
        raise PopartError("distributed=False contradicts enableDistributedReplicatedGraphs")
    return popart.ranks() if distributed else ALONE


def create_device(device: str | popart.DeviceInfo) -> Device:
    if isinstance(device, str):
        return registry.device(device)
    if not isinstance(device, popart.DeviceInfo):
        raise PopartError(
            f"the device must be a name such as 'cpu', or come from a DeviceManager, got {device!r}"
        )
    return device.create()
