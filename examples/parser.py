"""A dependency parser with bilinear attention and biaffine scorers, from word forms only.

The default data is UD English-Atis. Any Universal Dependencies treebank directory works.

    python examples/parser.py [--data DIRECTORY]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from readers import treebank
from readers.treebank import (
    PADDING,
    ROOT,
    SPECIAL_TOKEN_COUNT,
    UNKNOWN,
    Batch,
    Sentence,
    Vocabulary,
)
from tqdm import trange
from ufal.chu_liu_edmonds import chu_liu_edmonds

import funcnn
from funcnn import nn

# The hyperparameters were tuned with --validate, which never reads the test split.
MODEL_WIDTH = 128
KEY_WIDTH = 32
LABEL_WIDTH = 48
BLOCK_COUNT = 4
ATTENTION_HEAD_COUNT = 4
MAX_DISTANCE = 16  # larger relative positions are clipped to this
DROPOUT_RATE = 0.15
WORD_DROPOUT_RATE = 0.04
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.1
TOKENS_PER_BATCH = 512

MASKED_SCORE = -1e4
ROOT_ARC_PENALTY = 1e6  # large enough that a maximum spanning tree has only one root arc
PUBLISHED_RESULTS = "UDPipe 2, which uses BERT, has UAS 96.08 and LAS 94.51"


class ParserOutput(NamedTuple):
    """The encoding of each word, and its distribution over syntactic heads."""

    features: Array  # (batch, length, MODEL_WIDTH)
    head_log_probs: Array  # (batch, dependent, head)


class AttachmentScores(NamedTuple):
    """The percentages of words with the correct head (UAS), and head and label (LAS)."""

    unlabeled: float
    labeled: float


def apply_dropout(x: Array, key: Array | None) -> Array:
    """Apply inverted dropout, or return `x` if `key` is `None`."""
    if key is None:
        return x
    keep_rate = 1 - DROPOUT_RATE
    return x * jax.random.bernoulli(key, keep_rate, x.shape) / keep_rate


def gather_distance_bias(table: Array, length: int) -> Array:
    """Index `table` by clipped relative position. The result is `(length, length, ...)`."""
    positions = np.arange(length)
    distances = positions[None] - positions[:, None]
    return table[np.clip(distances, -MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE]


class EncoderBlock(nn.Module):
    """An MLP over a window of three words, and self-attention, each with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.local_mlp = nn.Sequential(
            nn.Linear(3 * MODEL_WIDTH, MODEL_WIDTH),
            jax.nn.relu,
            nn.Linear(MODEL_WIDTH, MODEL_WIDTH),
        )
        self.query = nn.Linear(MODEL_WIDTH, KEY_WIDTH)
        self.key = nn.Linear(MODEL_WIDTH, KEY_WIDTH)
        self.attention = nn.Bilinear(KEY_WIDTH, KEY_WIDTH, ATTENTION_HEAD_COUNT, bias=False)
        self.attention.weight *= 0.1
        self.distance_bias = nn.Parameter(jnp.zeros((2 * MAX_DISTANCE + 1, ATTENTION_HEAD_COUNT)))
        self.value = nn.Linear(MODEL_WIDTH, MODEL_WIDTH)
        self.output = nn.Linear(MODEL_WIDTH, MODEL_WIDTH)

    def forward(self, x: Array, is_word: Array, dropout_keys: Iterator[Array | None]) -> Array:
        """Transform `x`, of shape `(batch, length, MODEL_WIDTH)`. Consumes two dropout keys."""
        x += apply_dropout(self._apply_local_mlp(x, is_word), next(dropout_keys))
        return x + apply_dropout(self._apply_attention(x, is_word), next(dropout_keys))

    def _apply_local_mlp(self, x: Array, is_word: Array) -> Array:
        normalized = jax.nn.standardize(x) * is_word[..., None]
        padded = jnp.pad(normalized, [(0, 0), (1, 1), (0, 0)])
        windows = jnp.concatenate([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], axis=-1)
        return self.local_mlp(windows)

    def _apply_attention(self, x: Array, is_word: Array) -> Array:
        batch_size, length, _ = x.shape
        normalized = jax.nn.standardize(x)
        scores = self.attention.pairwise(self.query(normalized), self.key(normalized))
        scores += gather_distance_bias(self.distance_bias, length)[None]
        weights = jax.nn.softmax(scores, axis=2, where=is_word[:, None, :, None])
        values = self.value(normalized).reshape(batch_size, length, ATTENTION_HEAD_COUNT, -1)
        head_outputs = jnp.einsum("bqkh,bkhf->bqhf", weights, values)
        return self.output(head_outputs.reshape(x.shape))


class Parser(nn.Module):
    """An encoder with biaffine scorers for arcs and for their labels."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        word_count = SPECIAL_TOKEN_COUNT + len(vocabulary.word_ids)
        suffix_count = SPECIAL_TOKEN_COUNT + len(vocabulary.suffix_ids)
        self.word_embeddings = nn.Parameter(0.5 * funcnn.randn(word_count, MODEL_WIDTH))
        self.suffix_embeddings = nn.Parameter(0.3 * funcnn.randn(suffix_count, MODEL_WIDTH))
        self.blocks = [EncoderBlock() for _ in range(BLOCK_COUNT)]
        self.arc_projection = nn.Sequential(nn.Linear(MODEL_WIDTH, 2 * MODEL_WIDTH), jax.nn.relu)
        self.label_projection = nn.Sequential(nn.Linear(MODEL_WIDTH, 2 * LABEL_WIDTH), jax.nn.relu)
        # A linear term in the dependent is constant over its heads, so the softmax cancels it.
        self.arc = nn.Biaffine(MODEL_WIDTH, MODEL_WIDTH, 1, bias=False, linear1=False)
        self.distance_bias = nn.Parameter(jnp.zeros(2 * MAX_DISTANCE + 1))
        self.label = nn.Biaffine(LABEL_WIDTH, LABEL_WIDTH, len(vocabulary.label_ids))

    def forward(self, batch: Batch, key: Array | None = None) -> ParserOutput:
        """Encode the words and score their candidate heads. A PRNG `key` enables dropout."""
        key_count = 2 * BLOCK_COUNT + 2
        dropout_keys = iter([None] * key_count if key is None else jax.random.split(key, key_count))
        is_word = batch.words != PADDING
        x = self.word_embeddings[batch.words] + self.suffix_embeddings[batch.suffixes]
        x = apply_dropout(x, next(dropout_keys))
        for block in self.blocks:
            x = block(x, is_word, dropout_keys)
        features = apply_dropout(jax.nn.standardize(x), next(dropout_keys))
        return ParserOutput(features, self._score_heads(features, is_word))

    def _score_heads(self, features: Array, is_word: Array) -> Array:
        length = features.shape[1]
        dependents, heads = jnp.split(self.arc_projection(features), 2, axis=-1)
        scores = self.arc.pairwise(dependents, heads)[..., 0]
        scores += gather_distance_bias(self.distance_bias, length)[None]
        is_self_loop = jnp.eye(length, dtype=bool)[None]
        is_candidate = is_word[:, None, :] & ~is_self_loop
        return jax.nn.log_softmax(jnp.where(is_candidate, scores, MASKED_SCORE))

    def score_labels(self, features: Array, head_indices: Array) -> Array:
        """Return label logits `(batch, length, label_count)` for the arcs to `head_indices`."""
        dependents, heads = jnp.split(self.label_projection(features), 2, axis=-1)
        selected_heads = jnp.take_along_axis(heads, head_indices[..., None], axis=1)
        return self.label(dependents, selected_heads)


run_parser = jax.jit(Parser.forward)
score_labels = jax.jit(Parser.score_labels)


def compute_loss(model: Parser, batch: Batch, key: Array) -> Array:
    """Return the mean cross-entropy of heads and labels, with dropout and word dropout."""
    word_dropout_key, dropout_key = jax.random.split(key)
    is_scored = (batch.words != PADDING) & (batch.words != ROOT)
    is_dropped = jax.random.bernoulli(word_dropout_key, WORD_DROPOUT_RATE, is_scored.shape)
    words = jnp.where(is_scored & is_dropped, UNKNOWN, batch.words)
    output = model(batch._replace(words=words), dropout_key)
    label_logits = model.score_labels(output.features, batch.heads)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    head_losses = cross_entropy(output.head_log_probs, batch.heads)
    label_losses = cross_entropy(label_logits, batch.labels)
    return (head_losses + label_losses).mean(where=is_scored)


def sample_batch(buckets: list[Batch], generator: np.random.Generator) -> Batch:
    """Sample a bucket in proportion to its token count, and then sentences from it."""
    token_counts = np.array([bucket.words.size for bucket in buckets])
    bucket = buckets[generator.choice(len(buckets), p=token_counts / token_counts.sum())]
    sentence_count, length = bucket.words.shape
    rows = generator.choice(sentence_count, max(1, TOKENS_PER_BATCH // length))
    return Batch(*(array[rows] for array in bucket))


def train_model(model: Parser, buckets: list[Batch], step_count: int, seed: int) -> Parser:
    """Return the trained model. Each bucket has all the sentences of one padded length."""
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, step_count // 20, step_count)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1),
        optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY),
    )

    @jax.jit(donate_argnums=(0, 1))
    def train_step(
        model: Parser,
        optimizer_state: optax.OptState,
        key: Array,
        batch: Batch,
    ) -> tuple[Parser, optax.OptState, Array, Array]:
        key, dropout_key = jax.random.split(key)
        loss, grads = jax.value_and_grad(compute_loss)(model, batch, dropout_key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state, key, loss

    optimizer_state = optimizer.init(model)
    key = jax.random.key(seed)
    generator = np.random.default_rng(seed)
    progress = trange(step_count, desc="training")
    for _ in progress:
        batch = sample_batch(buckets, generator)
        model, optimizer_state, key, loss = train_step(model, optimizer_state, key, batch)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return model


def decode_tree(head_log_probs: np.ndarray) -> list[int]:
    """Return each word's head in the maximum spanning tree that has exactly one root arc.

    `head_log_probs` has shape `(dependent, head)`, and index 0 is the root.
    """
    scores = np.array(head_log_probs, np.float64)
    scores[:, 0] -= ROOT_ARC_PENALTY
    heads, _ = chu_liu_edmonds(scores)
    return heads[1:]


def parse_sentence(model: Parser, batch: Batch, word_count: int) -> Batch:
    """Return `batch`, which has one sentence, with the predicted heads and labels."""
    stop = word_count + 1
    output = run_parser(model, batch)
    heads = np.zeros_like(batch.heads)
    heads[0, 1:stop] = decode_tree(np.asarray(output.head_log_probs)[0, :stop, :stop])
    label_logits = np.asarray(score_labels(model, output.features, heads))
    return batch._replace(heads=heads, labels=label_logits.argmax(axis=-1))


def evaluate_model(
    model: Parser,
    vocabulary: Vocabulary,
    sentences: list[Sentence],
) -> AttachmentScores:
    """Parse `sentences`, and compare the results with their annotations."""
    correct_head_count = 0
    correct_arc_count = 0
    for length, bucket in treebank.bucket_by_length(sentences).items():
        for sentence in bucket:
            expected = vocabulary.encode_sentences([sentence], length)
            predicted = parse_sentence(model, expected, len(sentence.words))
            is_head_correct = predicted.heads == expected.heads
            is_arc_correct = is_head_correct & (predicted.labels == expected.labels)
            positions = slice(1, len(sentence.words) + 1)
            correct_head_count += is_head_correct[0, positions].sum()
            correct_arc_count += is_arc_correct[0, positions].sum()
    word_count = sum(len(sentence.words) for sentence in sentences)
    return AttachmentScores(
        unlabeled=100 * correct_head_count / word_count,
        labeled=100 * correct_arc_count / word_count,
    )


def save_plot(model: Parser, vocabulary: Vocabulary, sentence: Sentence, path: str) -> None:
    """Plot each word's distribution over its candidate heads."""
    word_count = len(sentence.words)
    output = run_parser(model, vocabulary.encode_sentences([sentence], word_count + 1))
    probabilities = np.exp(output.head_log_probs[0, 1:])

    figure = Figure(figsize=(6.5, 5.5), layout="constrained")
    axes = figure.subplots()
    heatmap = axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(heatmap, shrink=0.7)
    axes.scatter(sentence.heads, range(word_count), color="tab:orange", s=15)
    head_labels = ["(root)", *sentence.words]
    axes.set_xticks(range(word_count + 1), head_labels, rotation=90, parse_math=False)
    axes.set_yticks(range(word_count), sentence.words, parse_math=False)
    axes.set(xlabel="head", ylabel="word", title="Attention over heads (dots: the treebank's)")
    figure.savefig(path, bbox_inches="tight")


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="default: download Atis")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="parser.png")
    parser.add_argument("--validate", action="store_true", help="score the dev split, not test")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def main() -> None:
    """Train a parser, print its attachment scores, and plot one sentence."""
    arguments = parse_arguments()
    split = "dev" if arguments.validate else "test"
    train_sentences = treebank.load_split(arguments.data, "train")
    eval_sentences = treebank.load_split(arguments.data, split)
    print(f"{len(train_sentences)} training and {len(eval_sentences)} {split} sentences")
    vocabulary = Vocabulary(train_sentences)
    buckets = [
        vocabulary.encode_sentences(sentences, length)
        for length, sentences in treebank.bucket_by_length(train_sentences).items()
    ]

    funcnn.manual_seed(arguments.seed)
    model = train_model(Parser(vocabulary), buckets, arguments.steps, arguments.seed)

    scores = evaluate_model(model, vocabulary, eval_sentences)
    print(f"{split} UAS: {scores.unlabeled:.1f}")
    print(f"{split} LAS: {scores.labeled:.1f}")
    print(f"published on the Atis test split: {PUBLISHED_RESULTS}")
    plotted_sentence = min(eval_sentences, key=lambda sentence: abs(len(sentence.words) - 12))
    save_plot(model, vocabulary, plotted_sentence, arguments.picture)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
