"""Trains a small CNN on scikit-learn's handwritten digits, from .onnx file to .onnx file."""

from __future__ import annotations

import argparse
import sys
from math import cos, pi, prod
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import popart

EPOCHS = 20
LEARNING_RATE = 5e-3
NEEDED_ACCURACY = 0.97

NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) {
    first = Conv <pads = [1, 1, 1, 1]> (image, first_weight, first_bias)
    strokes = Relu(first)
    second = Conv <pads = [1, 1, 1, 1]> (strokes, second_weight, second_bias)
    shapes = Relu(second)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (shapes)
    features = Flatten(pooled)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
    probabilities = Softmax(logits)
}
"""
WEIGHT_SHAPES = {"first": (32, 1, 3, 3), "second": (64, 32, 3, 3), "head": (10, 64 * 4 * 4)}


def untrained_model(seed: int) -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(seed)
    for layer, shape in WEIGHT_SHAPES.items():
        weight = random.normal(0, prod(shape[1:]) ** -0.5, shape)
        for name, data in {"weight": weight, "bias": np.zeros(shape[0])}.items():
            tensor = onnx.numpy_helper.from_array(data.astype(np.float32), f"{layer}_{name}")
            model.graph.initializer.append(tensor)
    return model


def main(folder: Path, seed: int) -> str | None:
    """Returns what went wrong, if anything did."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    images, held_out_images, labels, held_out_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=seed
    )
    folder.mkdir(parents=True, exist_ok=True)
    untrained, trained = folder / "digits-untrained.onnx", folder / "digits.onnx"
    onnx.save(untrained_model(seed), untrained)

    trainer = popart.Trainer(untrained, "cross_entropy", "adamw", LEARNING_RATE, seed=seed)

    def after_epoch(epoch: int, results: dict[str, float]) -> None:
        print(f"epoch {epoch:2}/{EPOCHS}  loss {results['loss']:.4f}")
        trainer.learning_rate = LEARNING_RATE * (1 + cos(pi * epoch / EPOCHS)) / 2

    trainer.fit({"image": images, "labels": labels}, EPOCHS, batch_size=32, on_epoch=after_epoch)
    trainer.save(trained)

    # The held-out digits are first looked at here, after training has ended.
    ours = trainer.predict({"image": held_out_images})["probabilities"]
    accuracy = np.mean(ours.argmax(1) == held_out_labels)
    print(f"Accuracy on {len(ours)} held-out digits: {accuracy:.2%}")
    [theirs] = onnxruntime.InferenceSession(trained).run(None, {"image": held_out_images})
    if (theirs.argmax(1) != ours.argmax(1)).any() or not np.allclose(theirs, ours, atol=1e-4):
        return f"ONNX Runtime predicts something else from {trained}"
    print(f"ONNX Runtime makes the same predictions from {trained}")
    return None if accuracy >= NEEDED_ACCURACY else f"The accuracy is below {NEEDED_ACCURACY:.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="where the models go")
    parser.add_argument("--seed", type=int, default=0, help="for the split, weights and order")
    sys.exit(main(**vars(parser.parse_args())))
