"""Published models, fine-tuned with default settings. Dropout is off, as it is in their files."""

from __future__ import annotations

import os
import tempfile
import warnings
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import popart
from benchmarks.workloads import CLASSES, Batch, Workload
from popart.array import Array, exp, log, positions, where


class _Logits(nn.Module):
    """Ten scores for each sample, or for a language model the scores of every next token."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name
        self.eval()

    def forward(self, x: Tensor) -> Any:
        if self.name == "minilm":
            return self.model(x).last_hidden_state.mean(1)[:, :CLASSES]
        if self.name == "distilgpt2":
            return self.model(x, use_cache=False).logits.flatten(0, 1)
        return self.model(x).logits


def _minilm() -> nn.Module:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return _Logits(transformers.AutoModel.from_pretrained(name, add_pooling_layer=False), "minilm")


def _distilgpt2() -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return _Logits(model, "distilgpt2")


def _resnet50() -> nn.Module:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return _Logits(model, "resnet-50")


@dataclass(frozen=True)
class Export(Workload):
    learning_rate: float = 1e-5
    label_each_token: bool = False
    folds_weights: bool = False
    """Whether the exporter's optimiser would merge weights that PyTorch trains apart."""

    def batches(self, count: int) -> list[Batch]:
        batches = super().batches(count)
        if self.label_each_token:
            return [each | {"labels": np.roll(each["x"], -1, 1).ravel()} for each in batches]
        return batches

    def export(self) -> bytes:
        example = torch.from_numpy(self.batches(1)[0]["x"])
        with warnings.catch_warnings(action="ignore"):
            exported = torch.onnx.export(
                self.build(),
                (example,),
                input_names=["x"],
                optimize=not self.folds_weights,
                verbose=False,
            )
        assert exported is not None
        return bytes(exported.model_proto.SerializeToString())

    def flops(self) -> int:
        model = self.build()
        with FlopCounterMode(display=False) as counter:
            model(torch.from_numpy(self.batches(1)[0]["x"])).sum().backward()
        return int(counter.get_total_flops())


def _pooled_cross_entropy(outputs: dict[str, Array], batch: dict[str, Array]) -> Array:
    scores = outputs["last_hidden_state"].mean(1)[:, :CLASSES]
    picked = where(positions(scores, 1) == batch["labels"][:, None], scores, 0).sum(1)
    return (log(exp(scores).sum(1)) - picked).mean()


@dataclass(frozen=True)
class PublishedMiniLM(Export):
    """We train the file as it was published, and PyTorch the weights that it was made from."""

    def trainer_step(self, device: str) -> Any:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        trainer = popart.Trainer(
            path, _pooled_cross_entropy, "adam", self.learning_rate, device=device
        )
        rest = {"attention_mask": np.ones, "token_type_ids": np.zeros}
        return lambda batch: trainer.step(
            {name: fill(batch["x"].shape, np.int64) for name, fill in rest.items()}
            | {"input_ids": batch["x"], "labels": batch["labels"]}
        )


EXPORTS: dict[str, Workload] = {
    "all-MiniLM-L6-v2": PublishedMiniLM(_minilm, (8, 64), 30_522),
    "distilgpt2": Export(_distilgpt2, (2, 128), 50_257, label_each_token=True),
    "resnet-50": Export(_resnet50, (4, 3, 224, 224), folds_weights=True),
}


def new_length_seconds() -> float:
    """What the first step at another sequence length takes beyond a usual one, with no cache."""
    workload = EXPORTS["all-MiniLM-L6-v2"]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, POPART_CACHE_DIR=folder):
        step, [batch], seconds = workload.trainer_step("cpu"), workload.batches(1), []
        for length in 64, 45, 45:
            start = perf_counter()
            step(batch | {"x": batch["x"][:, :length]})
            seconds.append(perf_counter() - start)
    return seconds[1] - seconds[2]
