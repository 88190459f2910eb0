import numpy as np
import pytest
import torch

import popart

Clip = popart.ClipNormSettings
COMMON = {
    "defaultLearningRate": (0.05, True),
    "defaultWeightDecay": (0.2, True),
    "lossScaling": (8, True),
}


@pytest.mark.parametrize(
    "groups",
    [
        [Clip.clipAllWeights(5.5)],
        [Clip(["a"], 1.0), Clip(["b"], 0.3)],
        [Clip.clipWeights(["b"], 0.1)],
    ],
)
@pytest.mark.parametrize("kind", ["SGD0", "SGD1", "Decay", "L2Regularization"])
def test_matches_pytorch(problem, groups, kind):
    momentum = 0.9 * (kind == "SGD1")
    if is_sgd := kind.startswith("SGD"):
        task = problem(popart.SGD(COMMON | {"defaultMomentum": (momentum, True)}, groups))
    else:
        mode = popart.WeightDecayMode[kind]
        task = problem(popart.Adam(COMMON, weight_decay_mode=mode, clip_norm_settings=groups))
    task.train()
    weights = {name: torch.tensor(x.astype(np.float64)) for name, x in task.initial.items()}
    clipped_decay = 0.2 * (kind == "L2Regularization")
    if is_sgd:
        peer = torch.optim.SGD(weights.values(), 0.05, momentum, weight_decay=0.2)
    else:
        peer = torch.optim.AdamW(weights.values(), 0.05, eps=1e-6, weight_decay=0.2 - clipped_decay)
    for x in task.batches:
        for name, weight in weights.items():
            weight.grad = task.gradient(name, weight, torch.tensor(x)) + clipped_decay * weight
        for group in groups:
            members = [weights[name] for name in group.weightIds or "ab"]
            torch.nn.utils.clip_grad_norm_(members, group.maxNorm)
        peer.step()
    task.assert_weights({name: weight.numpy() for name, weight in weights.items()})


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([Clip.clipAllWeights(1), Clip(["a"], 1)], "must be the only group"),
        ([Clip(["a"], 1), Clip(["a", "b"], 1)], "'a' can be clipped once"),
        ([Clip(["a"], 0)], "finite and positive, got 0"),
        ([Clip(["c"], 1)], "no weight to clip named 'c'"),
        ([1.0], "needs a ClipNormSettings"),
    ],
)
def test_bad_groups_are_refused(problem, groups, message):
    with pytest.raises(popart.popart_exception, match=message):
        problem(popart.ConstSGD(0.1, clip_norm_settings=groups)).train()
