"""Convert spellings to phonemes, with a small Transformer whose attention scores are bilinear.

An encoder processes the letters. An autoregressive decoder attends to the letters and to a
key-value cache of the previous phonemes. The model is in g2p/transformer.py.

The default data is CMUdict. Any directory with train.txt, valid.txt and test.txt works, with a
word and its phonemes on each line.

    python examples/attention.py [--data DIRECTORY] [WORD ...]
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax
from g2p.tokens import (
    END,
    PADDING,
    Batch,
    Vocabulary,
    build_vocabulary,
    encode_length_buckets,
    encode_sequences,
    generate_batches,
)
from g2p.transformer import Transformer, decode_greedily
from jax import Array
from matplotlib.figure import Figure
from readers import dictionary
from readers.dictionary import Dictionary, Entry, Phonemes
from tqdm import tqdm

import funcnn

# The hyperparameters were tuned with --validate, which never reads the test split.
BATCH_SIZE = 256
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.1


type Params = dict[str, Array]


def compute_loss(model: Transformer, batch: Batch) -> Array:
    """Return the mean cross-entropy of next-phoneme prediction."""
    logits = model(batch.letters, batch.phonemes[:, :-1]).logits
    targets = batch.phonemes[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


def get_muon_axes(parameter_name: str) -> optax.contrib.MuonDimensionNumbers | None:
    """Return the matrix axes of a hidden layer's weight, or `None` to optimize it with Adam."""
    if parameter_name.endswith("score.weight"):
        return optax.contrib.MuonDimensionNumbers(1, (0, 2))
    if parameter_name.endswith(".W") and parameter_name != "output.W":
        return optax.contrib.MuonDimensionNumbers()
    return None


def train_model(model: Transformer, batches: Iterator[Batch], step_count: int) -> Transformer:
    """Return `model` after `step_count` optimizer steps."""
    params = dict(model.named_parameters())
    optimizer = optax.contrib.muon(
        optax.linear_schedule(LEARNING_RATE, 0, step_count),
        weight_decay=WEIGHT_DECAY,
        consistent_rms=0.2,
        muon_weight_dimension_numbers={name: get_muon_axes(name) for name in params},
    )

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_grads(params: Params, batch: Batch) -> Array:
        return compute_loss(model.with_parameters(params), batch)

    # This is jitted separately, so that it is not recompiled for each padded length.
    @jax.jit
    def update_params(
        params: Params,
        optimizer_state: optax.OptState,
        grads: Params,
    ) -> tuple[Params, optax.OptState]:
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    optimizer_state = optimizer.init(params)
    progress = tqdm(itertools.islice(batches, step_count), desc="training", total=step_count)
    for batch in progress:
        loss, grads = compute_loss_and_grads(params, batch)
        params, optimizer_state = update_params(params, optimizer_state, grads)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return model.with_parameters(params)


def predict_phonemes(
    model: Transformer,
    words: list[str],
    vocabulary: Vocabulary,
) -> dict[str, Phonemes]:
    """Return the predicted phonemes of each word."""
    letters = encode_sequences(words, vocabulary.letters)
    batch_size = min(BATCH_SIZE, len(words))
    batch_count = math.ceil(len(words) / batch_size)
    # `np.resize` fills the last batch with repeated rows, so all batches have one shape.
    batches = np.resize(letters, (batch_count, batch_size, letters.shape[1]))
    rows = np.concatenate([decode_greedily(model, batch) for batch in batches])
    predictions = {}
    for word, phoneme_ids in zip(words, rows.tolist(), strict=False):
        if END in phoneme_ids:
            phoneme_ids = phoneme_ids[: phoneme_ids.index(END)]
        predictions[word] = tuple(vocabulary.phonemes[index] for index in phoneme_ids)
    return predictions


def save_plot(model: Transformer, vocabulary: Vocabulary, entry: Entry, path: str) -> None:
    """Plot the last cross-attention's weights for `entry`, averaged over the heads."""
    letters = encode_sequences([entry.word], vocabulary.letters)
    phonemes = encode_sequences([["<start>", *entry.phonemes]], vocabulary.phonemes)
    output = jax.jit(Transformer.forward)(model, letters, phonemes)
    weights = jax.nn.softmax(output.cross_attention_scores.dense()[0], axis=1)

    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(weights.mean(-1), cmap="Blues", vmin=0)
    row_labels = [*entry.phonemes, "(end)"]
    axes.set_xticks(range(len(entry.word)), entry.word, parse_math=False)
    axes.set_yticks(range(len(row_labels)), row_labels, parse_math=False)
    axes.set_title("The letters that each phoneme attends to")
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", type=str.upper, metavar="WORD", help="to pronounce")
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="default: download CMUdict")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="attention.png")
    parser.add_argument("--validate", action="store_true", help="score the validation split")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def validate_words(words: list[str], vocabulary: Vocabulary) -> None:
    """Exit if a word is empty or has an out-of-vocabulary letter."""
    letters = vocabulary.letters[1:]
    for word in words:
        if not word or not set(word).issubset(letters):
            raise SystemExit(f"cannot pronounce {word!r}: the letters are {''.join(letters)}")


def remove_training_words(eval_data: Dictionary, train_data: Dictionary) -> Dictionary:
    """Return `eval_data` without the words of `train_data`, unless none would remain.

    CMUdict's validation split has words whose other pronunciations are in the training split.
    """
    held_out_data = {word: eval_data[word] for word in eval_data if word not in train_data}
    return held_out_data or eval_data


def main() -> None:
    """Train the model, print its word accuracy, and pronounce the requested words."""
    arguments = parse_arguments()
    train_path = dictionary.find_split(arguments.data, "train")
    eval_path = dictionary.find_split(arguments.data, "valid" if arguments.validate else "test")
    train_data = dictionary.read_dictionary(train_path)
    eval_data = remove_training_words(dictionary.read_dictionary(eval_path), train_data)
    entries = dictionary.list_entries(train_data)
    vocabulary = build_vocabulary(entries)
    validate_words(arguments.words, vocabulary)

    funcnn.manual_seed(arguments.seed)
    buckets = encode_length_buckets(entries, vocabulary)
    batches = generate_batches(buckets, BATCH_SIZE, arguments.seed)
    model = Transformer(len(vocabulary.letters), len(vocabulary.phonemes))
    model = train_model(model, batches, arguments.steps)

    eval_words = list(eval_data)
    sample_words = arguments.words or [eval_words[len(eval_words) // 2]]
    predictions = predict_phonemes(model, eval_words + sample_words, vocabulary)
    accuracy = np.mean([predictions[word] in eval_data[word] for word in eval_words])
    split_name = "validation" if arguments.validate else "test"
    print(f"{split_name} word accuracy: {accuracy:.3f}")
    if dictionary.is_cmudict(train_path) and dictionary.is_cmudict(eval_path):
        print(f"published: {dictionary.PUBLISHED_RESULTS}")
    for word in sample_words:
        print(f"{word}  {' '.join(predictions[word])}")
    plotted_word = sample_words[0]
    save_plot(model, vocabulary, Entry(plotted_word, predictions[plotted_word]), arguments.picture)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
