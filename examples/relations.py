"""Predict the missing triples of a knowledge graph, with one bilinear output for each relation.

Each entity is a vector, and each relation a block-diagonal matrix: a `grouped` layer with 2 x 2
blocks. The default data is CoDEx-S. Any directory with train.txt, valid.txt and test.txt works,
with one `head TAB relation TAB tail` on each line.

    python examples/relations.py [--graph kinships | --data DIRECTORY]
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from readers.triples import DATASETS, Graph, load_graph
from tqdm import trange

from funcnn import Scores, grouped

MIN_BATCH_SIZE = 32
MAX_BATCH_SIZE = 1024
TARGET_BATCH_COUNT = 64  # per epoch; a small graph uses smaller batches to get enough steps
PLOTTED_RELATION_COUNT = 30
HEAD, RELATION, TAIL = range(3)  # the columns of an array of triples


class Params(TypedDict):
    """The model's parameters."""

    entities: Array  # (entity_count, feature_count)
    relations: dict[str, Array]  # a `grouped` layer with an output per relation and per inverse


class RankingQueries(NamedTuple):
    """Triples whose tails are to be ranked."""

    triples: np.ndarray  # (query_count, 3)
    known_tails: np.ndarray  # (query_count, max_count): all true tails, padded with -1


def add_inverse_triples(graph: Graph, triples: np.ndarray) -> np.ndarray:
    """Append (tail, inverse relation, head) for each triple, so every query predicts a tail."""
    inverses = triples[:, ::-1].copy()
    inverses[:, RELATION] += len(graph.relations)
    return np.concatenate([triples, inverses]).astype(np.int32)


def init_params(key: Array, graph: Graph, feature_count: int) -> Params:
    """Return normally distributed parameters for the entities and relations of `graph`."""
    entity_key, relation_key = jax.random.split(key)
    initializer = jax.nn.initializers.normal(1e-2)
    return {
        "entities": initializer(entity_key, (len(graph.entities), feature_count)),
        "relations": grouped.init(
            relation_key,
            (feature_count, feature_count, 2 * len(graph.relations)),
            groups=feature_count // 2,
            bias=False,
            weight_init=initializer,
        ),
    }


def score_tails(params: Params, triples: Array) -> Scores:
    """Score every entity as the tail of each triple, under that triple's relation only."""
    entities = params["entities"]
    heads = entities[triples[:, HEAD]]
    return grouped.scores(params["relations"], heads, entities, output=triples[:, RELATION])


def compute_loss(params: Params, triples: Array, options: argparse.Namespace) -> Array:
    """Return the cross-entropies over tails and over relations, plus the N3 regularizer."""
    heads = params["entities"][triples[:, HEAD]]
    tails = params["entities"][triples[:, TAIL]]
    relation_ids = triples[:, RELATION]
    tail_loss = score_tails(params, triples).cross_entropy(triples[:, TAIL])
    relation_logits = grouped.apply(params["relations"], heads, tails)
    relation_losses = optax.softmax_cross_entropy_with_integer_labels(relation_logits, relation_ids)

    weight = params["relations"]["weight"]
    relation_penalties = jnp.sum(abs(weight) ** 3, axis=(1, 2, 3))[relation_ids]
    entity_penalties = jnp.sum(abs(heads) ** 3 + abs(tails) ** 3, axis=1)
    penalties = entity_penalties + relation_penalties
    auxiliary_losses = options.relation_loss * relation_losses + options.penalty * penalties
    return tail_loss + jnp.mean(auxiliary_losses)


def choose_batch_size(triple_count: int) -> int:
    """Return a size that gives about `TARGET_BATCH_COUNT` batches, within the size limits."""
    batch_size = max(triple_count // TARGET_BATCH_COUNT, MIN_BATCH_SIZE)
    return min(batch_size, MAX_BATCH_SIZE, triple_count)


def train_model(graph: Graph, options: argparse.Namespace) -> Params:
    """Return the params of the epoch with the highest validation MRR."""
    triples = add_inverse_triples(graph, graph.train)
    batch_size = choose_batch_size(len(triples))
    batch_count = len(triples) // batch_size
    schedule = optax.cosine_decay_schedule(options.learning_rate, options.epochs * batch_count)
    optimizer = optax.adagrad(schedule, initial_accumulator_value=0, eps=1e-12)

    @jax.jit
    def train_step(
        params: Params,
        optimizer_state: optax.OptState,
        batch: Array,
    ) -> tuple[Params, optax.OptState]:
        grads = jax.grad(compute_loss)(params, batch, options)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    params = init_params(jax.random.key(options.seed), graph, options.features)
    optimizer_state = optimizer.init(params)
    generator = np.random.default_rng(options.seed)
    validation_queries = make_ranking_queries(graph, graph.valid)
    best_mrr = 0
    best_params = params
    progress = trange(options.epochs, desc="epochs")
    for _ in progress:
        shuffled_triples = generator.permutation(triples)[: batch_count * batch_size]
        for batch in np.split(shuffled_triples, batch_count):
            params, optimizer_state = train_step(params, optimizer_state, batch)
        mrr = np.mean(1 / compute_filtered_ranks(params, validation_queries))
        if mrr >= best_mrr:
            best_mrr = mrr
            best_params = params
        progress.set_postfix_str(f"validation MRR {mrr:.3f}", refresh=False)
    return best_params


def make_ranking_queries(graph: Graph, triples: np.ndarray) -> RankingQueries:
    """Return `triples` and their inverses, each with its true tails from all splits."""
    tails_by_query = defaultdict(list)
    all_triples = np.concatenate([graph.train, graph.valid, graph.test])
    for head, relation, tail in add_inverse_triples(graph, all_triples).tolist():
        tails_by_query[head, relation].append(tail)

    triples = add_inverse_triples(graph, triples)
    tail_lists = [tails_by_query[head, relation] for head, relation, _ in triples.tolist()]
    max_tail_count = max(map(len, tail_lists))
    known_tails = np.full((len(triples), max_tail_count), -1, np.int32)
    for row, tails in zip(known_tails, tail_lists, strict=True):
        row[: len(tails)] = tails
    return RankingQueries(triples, known_tails)


@jax.jit
def compute_filtered_ranks(params: Params, queries: RankingQueries) -> Array:
    """Rank each query's tail among all entities except its other true tails."""
    scores = score_tails(params, queries.triples).mask(exclude=queries.known_tails)
    return scores.rank(queries.triples[:, TAIL])[:, 0]


def save_plot(graph: Graph, triples: np.ndarray, ranks: np.ndarray, path: str) -> None:
    """Plot the MRR of the most frequent relations. `ranks` covers `triples` and their inverses."""
    ranks_by_direction = ranks.reshape(2, -1)
    triple_counts = np.bincount(triples[:, RELATION])
    mrrs = []
    labels = []
    for relation in np.argsort(-triple_counts)[:PLOTTED_RELATION_COUNT]:
        if triple_counts[relation]:
            has_relation = triples[:, RELATION] == relation
            mrrs.append(np.mean(1 / ranks_by_direction[:, has_relation]))
            labels.append(f"{graph.relations[relation][-40:]} ({triple_counts[relation]})")

    figure = Figure(figsize=(6, 1 + 0.22 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(labels)), mrrs)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlim=(0, 1), xlabel="filtered MRR", ylabel="relation (facts)")
    axes.invert_yaxis()
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    # The defaults were tuned with --validate, which never scores the test split.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="default: download --graph")
    parser.add_argument("--graph", choices=DATASETS, default="codex-s")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--features", type=int, default=512, help="embedding size; must be even")
    parser.add_argument("--learning-rate", type=float, default=0.2)
    parser.add_argument("--penalty", type=float, default=0.01, help="N3 regularization weight")
    parser.add_argument("--relation-loss", type=float, default=0.5, help="weight of this loss term")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="relations.png")
    parser.add_argument("--validate", action="store_true", help="score valid.txt, not test.txt")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.features < 2 or arguments.features % 2:
        parser.error("--epochs must be at least 1, and --features a positive even number")
    return arguments


def main() -> None:
    """Train a model, print its ranking metrics, and plot them by relation."""
    arguments = parse_arguments()
    graph = load_graph(arguments.data, arguments.graph)
    print(f"{len(graph.entities)} entities and {len(graph.relations)} relations")
    params = train_model(graph, arguments)

    split = "validation" if arguments.validate else "test"
    triples = graph.valid if arguments.validate else graph.test
    ranks = np.asarray(compute_filtered_ranks(params, make_ranking_queries(graph, triples)))
    print(f"{split} MRR: {np.mean(1 / ranks):.3f}")
    print(f"{split} hits@10: {np.mean(ranks <= 10):.3f}")
    if graph.published_results:
        print(f"published on the test split: {graph.published_results}")
    save_plot(graph, triples, ranks, arguments.picture)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
