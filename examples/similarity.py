"""Match the top half of a handwritten digit to its bottom half, with pure functions only.

Two small encoders embed the halves, and a bilinear layer scores every top against every
bottom. The digits, by Alpaydin and Kaynak, ship with scikit-learn.

    python examples/similarity.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

from funcnn import Scores, bilinear, dot_scores, mlp

# The hyperparameters were tuned with --validate, which never uses the test images.
HIDDEN_SIZE = 256
EMBEDDING_SIZE = 64
BATCH_SIZE = 256
NOISE_STDDEV = 0.12
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.5

HALF_PIXEL_COUNT = 32
TRAIN_IMAGE_COUNT = 1297
VALIDATION_IMAGE_COUNT = 400
PLOTTED_QUERY_COUNT = 6
PLOTTED_MATCH_COUNT = 8


def init_params(key: Array) -> optax.Params:
    """Return the parameters of the two encoders and the bilinear layer."""
    top_key, bottom_key, score_key = jax.random.split(key, 3)
    encoder_sizes = (HALF_PIXEL_COUNT, HIDDEN_SIZE, EMBEDDING_SIZE)
    return {
        "top": mlp.init(top_key, encoder_sizes),
        "bottom": mlp.init(bottom_key, encoder_sizes),
        "score": bilinear.init(score_key, (EMBEDDING_SIZE, EMBEDDING_SIZE, 1), bias=False),
    }


def split_halves(images: Array) -> tuple[Array, Array]:
    """Return the top and bottom halves of flattened images of shape `(batch, 64)`."""
    return images[:, :HALF_PIXEL_COUNT], images[:, HALF_PIXEL_COUNT:]


def compute_scores(params: optax.Params, images: Array) -> Scores:
    """Score the top half of each image (rows) against the bottom half of each (columns)."""
    tops, bottoms = split_halves(images)
    top_embeddings = mlp.apply(params["top"], tops, activation=jax.nn.gelu)
    bottom_embeddings = mlp.apply(params["bottom"], bottoms, activation=jax.nn.gelu)
    return bilinear.scores(params["score"], top_embeddings, bottom_embeddings)[..., 0]


def compute_loss(params: optax.Params, images: Array) -> Array:
    """Return the contrastive loss, whose positive pairs are the halves of one image."""
    return compute_scores(params, images).contrastive_loss()


def train_model(key: Array, images: Array, step_count: int) -> optax.Params:
    """Return the parameters after `step_count` steps on batches with Gaussian noise."""
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, step_count)
    optimizer = optax.adamw(schedule, weight_decay=WEIGHT_DECAY)

    @jax.jit
    def train_step(
        params: optax.Params,
        optimizer_state: optax.OptState,
        key: Array,
        images: Array,
    ) -> tuple[optax.Params, optax.OptState, Array, Array]:
        key, batch_key, noise_key = jax.random.split(key, 3)
        batch = jax.random.choice(batch_key, images, (BATCH_SIZE,), replace=False)
        batch += NOISE_STDDEV * jax.random.normal(noise_key, batch.shape)
        loss, grads = jax.value_and_grad(compute_loss)(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, key, loss

    init_key, key = jax.random.split(key)
    params = init_params(init_key)
    optimizer_state = optimizer.init(params)
    progress = trange(step_count, desc="training")
    for _ in progress:
        params, optimizer_state, key, loss = train_step(params, optimizer_state, key, images)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params


def compute_recall_at_10(scores: Scores) -> float:
    """Return the fraction of rows whose diagonal score is among their top 10."""
    ranks = scores.rank(jnp.arange(scores.shape[0]))
    return float(jnp.mean(ranks <= 10))


def save_plot(images: np.ndarray, scores: Scores, path: str) -> None:
    """Plot the first few top halves with their top-k bottom halves, and outline true matches."""
    tops, bottoms = split_halves(images)
    _, match_indices = scores.top_k(PLOTTED_MATCH_COUNT)
    column_count = PLOTTED_MATCH_COUNT + 1
    figure = Figure(figsize=(column_count, PLOTTED_QUERY_COUNT + 0.5), layout="constrained")
    figure.suptitle("Each top half with its highest-scoring bottoms (green: correct)")
    for query_index, row in enumerate(figure.subplots(PLOTTED_QUERY_COUNT, column_count)):
        matches = np.asarray(match_indices)[query_index]
        # The first column shows the query alone.
        for axes, match_index in zip(row, [None, *matches], strict=True):
            bottom = np.zeros(HALF_PIXEL_COUNT) if match_index is None else bottoms[match_index]
            digit = np.concatenate([tops[query_index], bottom]).reshape(8, 8)
            axes.imshow(digit, cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            if match_index == query_index:
                axes.spines[:].set(color="tab:green", linewidth=4)
    figure.savefig(path, dpi=70)


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="similarity.png")
    parser.add_argument("--validate", action="store_true", help="score held-out training rows")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def main() -> None:
    """Train a model, compare its recall with the dot product's, and plot some matches."""
    arguments = parse_arguments()
    images = (load_digits().data / 16).astype(np.float32)
    train_images, eval_images = np.split(images, [TRAIN_IMAGE_COUNT])
    if arguments.validate:
        train_images, eval_images = np.split(train_images, [-VALIDATION_IMAGE_COUNT])
    mean_image = train_images.mean(axis=0)

    key = jax.random.key(arguments.seed)
    params = train_model(key, jnp.asarray(train_images - mean_image), arguments.steps)

    centered_images = eval_images - mean_image
    scores = compute_scores(params, centered_images)
    baseline_scores = dot_scores(*split_halves(centered_images))[..., 0]
    split = "validation" if arguments.validate else "test"
    print(f"dot-product baseline: {compute_recall_at_10(baseline_scores):.2f}")
    print(f"{split} recall@10: {compute_recall_at_10(scores):.2f}")
    save_plot(eval_images, scores, arguments.picture)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
