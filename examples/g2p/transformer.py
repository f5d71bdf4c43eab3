"""An encoder-decoder Transformer with bilinear attention scores, and its greedy decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import funcnn
from funcnn import Scores, bilinear, nn
from g2p.tokens import END, PADDING, START

MODEL_WIDTH = 96
HEAD_COUNT = 4
KEY_WIDTH = 24
ENCODER_BLOCK_COUNT = 3
DECODER_BLOCK_COUNT = 1
MAX_DISTANCE = 8  # larger relative positions are clipped to this
EXTRA_DECODING_STEP_COUNT = 6  # beyond the number of letters


class KeyValues(NamedTuple):
    """The keys and values of an attention layer."""

    keys: Array  # (batch, length, KEY_WIDTH)
    values: Array  # (batch, length, HEAD_COUNT, MODEL_WIDTH // HEAD_COUNT)


class EncoderOutput(NamedTuple):
    """The inputs of the decoder's cross-attention."""

    key_values: list[KeyValues]  # one for each decoder block
    letter_mask: Array  # (batch, 1, length), False at padding


class DecoderOutput(NamedTuple):
    """The result of decoding some positions."""

    logits: Array  # (batch, length, phoneme_count), for the next phoneme
    caches: list[KeyValues]  # one for each decoder block
    cross_attention_scores: Scores  # of the last block


def normalize(x: Array) -> Array:
    """Apply layer normalization without parameters."""
    return jax.nn.standardize(x, epsilon=1e-6)


class Attention(nn.Module):
    """Attention with one bilinear output per head, and a learned relative position bias."""

    def __init__(self) -> None:
        self.key = nn.Linear(MODEL_WIDTH, KEY_WIDTH)
        self.value = nn.Linear(MODEL_WIDTH, MODEL_WIDTH)
        self.score = nn.Bilinear(
            MODEL_WIDTH,
            KEY_WIDTH,
            HEAD_COUNT,
            bias=False,
            weight_init=bilinear.unit_variance,
        )
        self.output = nn.Linear(MODEL_WIDTH, MODEL_WIDTH)
        # Each head's bias initially peaks at a different nearby position.
        distances = jnp.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)[:, None]
        peak_distances = jnp.linspace(-1.5, 1.5, HEAD_COUNT).round()[None]
        self.bias = nn.Parameter(-abs(distances - peak_distances))

    def project_key_values(self, x: Array) -> KeyValues:
        """Return the keys and values of `x`, which has shape `(batch, length, MODEL_WIDTH)`."""
        keys = self.key(x)
        values = self.value(x).reshape(*x.shape[:2], HEAD_COUNT, -1)
        return KeyValues(keys, values)

    def compute_scores(self, x: Array, keys: Array, offset: int | Array = 0) -> Scores:
        """Score the queries `x`, whose first position is `offset`, against `keys`."""

        def add_bias(score: Array, row: Array, column: Array, head: Array) -> Array:
            distance = jnp.clip(column - row, -MAX_DISTANCE, MAX_DISTANCE)
            return score + self.bias[distance + MAX_DISTANCE, head]

        scores = self.score.scores(x, keys)
        _, rows, columns, heads = jnp.indices(scores.shape, sparse=True)
        return scores.map(add_bias, rows + offset, columns, heads)

    def forward(self, scores: Scores, values: Array) -> Array:
        """Attend to `values`, concatenate the heads, and apply the output projection."""
        head_outputs = scores.attend(values)
        return self.output(jax.lax.collapse(head_outputs, 2))


def make_feed_forward() -> nn.Sequential:
    """Return a pre-normalized MLP with one hidden layer."""
    return nn.Sequential(
        normalize,
        nn.Linear(MODEL_WIDTH, 2 * MODEL_WIDTH),
        jax.nn.relu,
        nn.Linear(2 * MODEL_WIDTH, MODEL_WIDTH),
    )


class EncoderBlock(nn.Module):
    """Self-attention and an MLP, each with a residual connection."""

    def __init__(self) -> None:
        self.attention = Attention()
        self.feed_forward = make_feed_forward()

    def forward(self, x: Array, letter_mask: Array) -> Array:
        """Transform `x`, of shape `(batch, length, MODEL_WIDTH)`."""
        keys, values = self.attention.project_key_values(normalize(x))
        scores = self.attention.compute_scores(normalize(x), keys)
        x += self.attention(scores.mask(letter_mask), values)
        return x + self.feed_forward(x)


class DecoderBlock(nn.Module):
    """Causal self-attention, cross-attention and an MLP, each with a residual connection."""

    def __init__(self) -> None:
        self.self_attention = Attention()
        self.cross_attention = Attention()
        self.feed_forward = make_feed_forward()

    def forward(
        self,
        x: Array,
        letters: KeyValues,
        letter_mask: Array,
        cache: KeyValues,
        offset: int | Array,
    ) -> tuple[Array, KeyValues, Scores]:
        """Return the new `x`, `cache` updated at `offset`, and the cross-attention scores."""
        cache = jax.tree.map(
            lambda buffer, update: jax.lax.dynamic_update_slice_in_dim(buffer, update, offset, 1),
            cache,
            self.self_attention.project_key_values(normalize(x)),
        )
        self_scores = self.self_attention.compute_scores(normalize(x), cache.keys, offset)
        self_scores = self_scores.mask(causal=True, offset=offset)
        x += self.self_attention(self_scores, cache.values)

        cross_scores = self.cross_attention.compute_scores(normalize(x), letters.keys, offset)
        cross_scores = cross_scores.mask(letter_mask)
        x += self.cross_attention(cross_scores, letters.values)
        return x + self.feed_forward(x), cache, cross_scores


class Transformer(nn.Module):
    """An encoder-decoder model from letter IDs to phoneme logits."""

    def __init__(self, letter_count: int, phoneme_count: int) -> None:
        self.letter_embeddings = nn.Parameter(funcnn.randn(letter_count, MODEL_WIDTH))
        self.phoneme_embeddings = nn.Parameter(funcnn.randn(phoneme_count, MODEL_WIDTH))
        self.encoder = [EncoderBlock() for _ in range(ENCODER_BLOCK_COUNT)]
        self.decoder = [DecoderBlock() for _ in range(DECODER_BLOCK_COUNT)]
        self.output = nn.Linear(MODEL_WIDTH, phoneme_count)

    def encode(self, letters: Array) -> EncoderOutput:
        """Encode letter IDs of shape `(batch, length)`."""
        x = self.letter_embeddings[letters]
        letter_mask = (letters != PADDING)[:, None]
        for block in self.encoder:
            x = block(x, letter_mask)
        key_values = [
            block.cross_attention.project_key_values(normalize(x)) for block in self.decoder
        ]
        return EncoderOutput(key_values, letter_mask)

    def init_caches(self, batch_size: int, length: int) -> list[KeyValues]:
        """Return a self-attention cache of `length` positions for each decoder block."""
        zeros = jnp.zeros((batch_size, length, MODEL_WIDTH))
        return [block.self_attention.project_key_values(zeros) for block in self.decoder]

    def decode(
        self,
        phonemes: Array,
        encoded: EncoderOutput,
        caches: list[KeyValues],
        offset: int | Array = 0,
    ) -> DecoderOutput:
        """Decode phoneme IDs of shape `(batch, length)`, whose first position is `offset`."""
        x = self.phoneme_embeddings[phonemes]
        updated_caches = []
        for block, letters, cache in zip(self.decoder, encoded.key_values, caches, strict=True):
            x, cache, scores = block(x, letters, encoded.letter_mask, cache, offset)
            updated_caches.append(cache)
        logits = self.output(normalize(x))
        return DecoderOutput(logits, updated_caches, scores)

    def forward(self, letters: Array, phonemes: Array) -> DecoderOutput:
        """Decode all positions of `phonemes` at once, with teacher forcing."""
        encoded = self.encode(letters)
        caches = self.init_caches(*phonemes.shape)
        return self.decode(phonemes, encoded, caches)


@jax.jit
def decode_greedily(model: Transformer, letters: Array) -> Array:
    """Return the most probable phoneme ID at each step, of shape `(batch, step_count)`."""
    encoded = model.encode(letters)
    batch_size, letter_count = letters.shape
    step_count = letter_count + EXTRA_DECODING_STEP_COUNT
    type Carry = tuple[Array, list[KeyValues]]

    def decode_step(carry: Carry, position: Array) -> tuple[Carry, Array]:
        previous_ids, caches = carry
        output = model.decode(previous_ids, encoded, caches, position)
        next_ids = END + output.logits[..., END:].argmax(-1)  # never PADDING or START
        return (next_ids, output.caches), next_ids[:, 0]

    start_ids = jnp.full((batch_size, 1), START)
    caches = model.init_caches(batch_size, step_count)
    _, phoneme_ids = jax.lax.scan(decode_step, (start_ids, caches), jnp.arange(step_count))
    return phoneme_ids.T
