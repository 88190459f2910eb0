"""The real models: downloaded, or exported from PyTorch, once, into the user's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import platformdirs
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

CACHE = platformdirs.user_cache_path("open-popart") / "test-models"
MINI_LM = "Xenova/all-MiniLM-L6-v2"


def mini_lm(file="model.onnx"):
    return hf_hub_download(MINI_LM, f"onnx/{file}")


def voice():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", name)


class FirstOutput(nn.Module):
    def __init__(self, model, **settings):
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x):
        return self.model(x, **self.settings)[0]


class UNet(nn.Module):
    """Two levels, one going up by a transposed convolution and one by interpolation."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        self.top, self.middle, self.bottom = block(3, 8), block(8, 16), block(16, 32)
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.middle_out, self.top_out = block(32, 16), block(24, 8)
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(nn.functional.max_pool2d(top, 2))
        bottom = self.bottom(nn.functional.max_pool2d(middle, 2))
        middle = self.middle_out(torch.cat([middle, self.up(bottom)], 1))
        wide = nn.functional.interpolate(middle, scale_factor=2, mode="bilinear")
        return self.head(self.top_out(torch.cat([top, wide], 1)))


def u_net():
    torch.manual_seed(0)
    model = UNet()
    with torch.no_grad():
        model(torch.randn(4, 3, 16, 16))  # So that the statistics are not their defaults.
    return model


def pretrained(kind, name):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


@dataclass(frozen=True)
class Export:
    """A model with one input, "x", and one output, "y"."""

    name: str
    build: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    vocabulary: int | None = None

    def example(self, shape):
        random = np.random.default_rng(0)
        if self.vocabulary:
            return random.integers(self.vocabulary, size=shape)
        return random.standard_normal(shape, np.float32)

    def path(self, *, folded=True):
        """As `torch.onnx.export` writes it by default, or without its constant folding."""
        versions = "-".join(map(version, ("torch", "transformers", "onnxscript")))
        folder = CACHE / versions / f"{self.name}-{'default' if folded else 'unfolded'}"
        if not folder.exists():
            small, large = self.shapes
            axes = [axis for axis, size in enumerate(small) if size != large[axis]]
            unfinished = folder.with_suffix(".unfinished")
            unfinished.mkdir(parents=True, exist_ok=True)
            torch.onnx.export(
                self.build().eval(),
                (torch.from_numpy(self.example(large)),),
                unfinished / "model.onnx",
                input_names=["x"],
                output_names=["y"],
                dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.DYNAMIC),),
                optimize=folded,
                verbose=False,
            )
            unfinished.rename(folder)
        return folder / "model.onnx"


IMAGES = (1, 3, 224, 224), (2, 3, 224, 224)
EXPORTS = [
    Export("u-net", u_net, ((1, 3, 16, 16), (2, 3, 32, 24))),
    Export(
        "distilgpt2",
        lambda: FirstOutput(
            pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), use_cache=False
        ),
        ((1, 7), (2, 12)),
        vocabulary=50257,
    ),
    Export(
        "resnet-50",
        lambda: FirstOutput(pretrained("AutoModelForImageClassification", "microsoft/resnet-50")),
        ((1, 3, 64, 64), (2, 3, 96, 128)),
    ),
    Export(
        "vit-base",
        lambda: FirstOutput(
            pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")
        ),
        IMAGES,
    ),
    Export(
        "whisper-encoder",
        lambda: FirstOutput(pretrained("WhisperModel", "openai/whisper-tiny").encoder),
        ((1, 80, 3000), (2, 80, 3000)),
    ),
]
