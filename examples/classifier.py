"""Classify handwritten digits with an `nn.Module`, then save it and load it again.

python examples/classifier.py
"""

import argparse

import jax
import numpy as np
import optax
from jax import Array
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_digits
from tqdm import trange

import funcnn
from funcnn import nn

PIXEL_COUNT = 64
HALF_PIXEL_COUNT = PIXEL_COUNT // 2
TRAIN_IMAGE_COUNT = 1297
BATCH_SIZE = 128
NOISE_STDDEV = 0.2
LEARNING_RATE = 3e-3


class Classifier(nn.Module):
    """Encodes an image's top and bottom halves separately, and combines them bilinearly."""

    def __init__(self, hidden_size: int = 64, class_count: int = 10) -> None:
        super().__init__()
        self.top = nn.Sequential(nn.Linear(HALF_PIXEL_COUNT, hidden_size), jax.nn.relu)
        self.bottom = nn.Sequential(nn.Linear(HALF_PIXEL_COUNT, hidden_size), jax.nn.relu)
        self.combine = nn.Bilinear(hidden_size, hidden_size, class_count)

    def forward(self, images: Array) -> Array:
        """Map images of shape `(..., PIXEL_COUNT)` to logits of shape `(..., class_count)`."""
        top_features = self.top(images[..., :HALF_PIXEL_COUNT])
        bottom_features = self.bottom(images[..., HALF_PIXEL_COUNT:])
        return self.combine(top_features, bottom_features)


def compute_loss(model: Classifier, images: Array, labels: Array) -> Array:
    """Return the mean cross-entropy."""
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


def compute_accuracy(model: Classifier, images: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of images that are classified correctly."""
    is_correct = model(images).argmax(axis=1) == labels
    return float(is_correct.mean())


def train_model(
    model: Classifier,
    images: np.ndarray,
    labels: np.ndarray,
    step_count: int,
) -> Classifier:
    """Return `model` after `step_count` steps on batches with Gaussian noise."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(LEARNING_RATE, step_count))

    @jax.jit
    def train_step(
        model: Classifier,
        optimizer_state: optax.OptState,
        images: Array,
        labels: Array,
    ) -> tuple[Classifier, optax.OptState]:
        grads = jax.grad(compute_loss)(model, images, labels)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state

    optimizer_state = optimizer.init(model)
    generator = np.random.default_rng(0)
    for _ in trange(step_count, desc="training"):
        rows = generator.choice(len(images), BATCH_SIZE)
        noisy_images = images[rows] + NOISE_STDDEV * funcnn.randn(BATCH_SIZE, PIXEL_COUNT)
        model, optimizer_state = train_step(model, optimizer_state, noisy_images, labels[rows])
    return model


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--weights", default="classifier.safetensors")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def main() -> None:
    """Train and save a model, and print its accuracy before and after loading."""
    arguments = parse_arguments()
    pixels, labels = load_digits(return_X_y=True)
    train_images, test_images = np.split(pixels / 16, [TRAIN_IMAGE_COUNT])
    train_labels, test_labels = np.split(labels, [TRAIN_IMAGE_COUNT])
    model = train_model(Classifier(), train_images, train_labels, arguments.steps)
    print(model)
    save_file(jax.device_get(model.state_dict()), arguments.weights)

    loaded_model = Classifier()
    loaded_model.load_state_dict(load_file(arguments.weights))
    accuracy = compute_accuracy(model, test_images, test_labels)
    loaded_accuracy = compute_accuracy(loaded_model, test_images, test_labels)
    print(f"test accuracy: {accuracy:.3f}")
    print(f"loaded from {arguments.weights}: {loaded_accuracy:.3f}")


if __name__ == "__main__":
    main()
