"""Prepares a run's data: the corpus, its split, and batches on the devices."""

import collections
import concurrent.futures
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ddtree_jax.drafters import DrafterConfig
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json, write_json
from ddtree_jax.ops.mesh import DATA, replicate, sharding
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.training import migrations
from ddtree_jax.training.data.answering import build_corpus
from ddtree_jax.training.data.batches import Batch, Batches
from ddtree_jax.training.data.corpus import Corpus
from ddtree_jax.training.data.features import training_layers
from ddtree_jax.training.data.sources import Source
from ddtree_jax.training.data.split import Split, split
from ddtree_jax.training.deadline import Deadline
from ddtree_jax.training.recipe import Recipe

_CUT_NOTE = "cut.json"


@dataclasses.dataclass(frozen=True)
class Data:
    """A run's corpus, its split, and the batches made from it.

    Attributes:
        most_anchors: The most that one document can have.
        tau_inflated_until: Up to this step, an earlier release measured tau on text that it also
            trained on.
    """

    batches: Batches
    split: Split
    corpus: Corpus
    mesh: Mesh
    most_anchors: int
    tau_inflated_until: int = 0

    def from_step(self, first: int, last: int) -> Iterator[Batch]:
        """Yields the batches from step `first` to before `last`, reading ahead on a thread."""
        with concurrent.futures.ThreadPoolExecutor(1) as reader:
            ahead: collections.deque[Any] = collections.deque()
            for step in range(first, last + 2):
                if step < last:
                    ahead.append(reader.submit(lambda at: self.place(self.batches[at]), step))
                if step >= first + 2:
                    yield ahead.popleft().result()

    def place(self, batch: Batch) -> Batch:
        """Puts a batch on the devices, with its rows sharded over the data axis."""
        rows: Batch = jax.tree.map(
            lambda x: jax.make_array_from_callback(
                x.shape, sharding(self.mesh, x.shape, DATA), x.__getitem__
            ),
            batch._replace(vocabulary=None),
        )
        return rows._replace(vocabulary=replicate(batch.vocabulary, self.mesh))

    def held_out_batches(self, part: slice = slice(None)) -> Iterator[Batch]:
        """Each held-out document alone, with every token of its answers as an anchor."""
        for document in self.split.held_out[part]:
            yield self.batches.assemble([[document]], self.most_anchors, np.random.default_rng(0))


def prepare_data(
    target: Target,
    config: DrafterConfig,
    recipe: Recipe,
    sources: Sequence[Source],
    run: Path,
    deadline: Deadline,
) -> Data:
    """Builds or reuses the run's corpus and features, and holds some documents out."""
    settings, cache = recipe.corpus, None
    if settings.cache_features:
        layers = training_layers(config.feature_layers, target.config.depth)
        features = Path(settings.features_folder or run / "features")
        cache = migrations.open_features(target, features, layers)
    folder = Path(settings.folder or run / "corpus")
    # A batch depends on the whole corpus, so a run must go on with the one that it began with.
    if (note := run / _CUT_NOTE).exists():
        sources = sources[: read_json(note).get("documents")]
    adopted = migrations.adopt_run_data(target, run, folder, sources)
    shards = migrations.open_corpus(target, folder, sources, adopted.shards if adopted else None)
    build = functools.partial(
        build_corpus, target, sources, shards, settings.batch_size, attention=settings.attention
    )
    if adopted:
        corpus = build(cache, plan=adopted.shards)
        usable = _usable_documents(corpus, recipe.batch.row_length)
        parts, inflated_until = adopted.split(target, corpus, usable, settings.held_out)
    else:
        corpus = build(cache, deadline=deadline)
        if len(corpus) < len(sources):
            log.warning(
                "there was time for only the first %d of %d rows", len(corpus), len(sources)
            )
            write_json(note, {"documents": len(corpus)})
        usable = _usable_documents(corpus, recipe.batch.row_length)
        parts, inflated_until = split(target, corpus, usable, settings.held_out), 0
    batches = Batches(corpus, parts.trained, cache, recipe.batch, recipe.loss, recipe.seed)
    longest = recipe.batch.row_length
    anchors = longest if settings.keep_answers else min(longest, settings.max_new_tokens)
    return Data(batches, parts, corpus, target.mesh, anchors, inflated_until)


def _usable_documents(corpus: Corpus, row_length: int) -> np.ndarray:
    usable = (corpus.first_anchor >= 0) & (corpus.first_anchor + 1 < row_length)
    if not usable.any():
        raise InputError(
            "the corpus has nothing to learn from: no answer has two tokens; give other prompts"
        )
    if not usable.all():
        log.warning("left out %d of %d rows: no answer of two tokens", (~usable).sum(), len(corpus))
    if cut := (corpus.length > row_length).sum():
        log.warning("%d of %d rows are cut to row_length = %d", cut, len(corpus), row_length)
    return np.flatnonzero(usable)
