"""Packs documents into training batches. A batch depends only on the seed and the step.

An anchor is a token of an answer from which the drafter drafts a block, as it does from a tree's
root in decoding. A slot is an index into a packed row.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.training.data.corpus import Corpus, Document, anchor_positions
from ddtree_jax.training.data.features import FeatureCache
from ddtree_jax.training.recipe import BatchRecipe, LossRecipe


class Vocabulary(NamedTuple):
    """The tokens of a sampled softmax, each with the log of how many tokens it stands for."""

    ids: Int[Array | np.ndarray, " kept"]
    log_count: Float[Array | np.ndarray, " kept"]


def draw_vocabulary(
    counts: np.ndarray, tokens: np.ndarray, kept: int, sampled: int, random: np.random.Generator
) -> Vocabulary:
    """Chooses the tokens of one step's softmax.

    The first `kept` are the batch's own `tokens` and then the most frequent. `sampled` random ones
    stand for the rest. Without those, nothing holds down the logits of rare tokens, and trees fill
    up with them.
    """
    priority = counts.astype(np.float64)
    priority[tokens] += priority.max() + 1
    first, rest = np.split(np.argsort(-priority, kind="stable"), [kept])
    sample = random.choice(rest, min(sampled, len(rest)), replace=False)
    stands_for = np.repeat([1, len(rest) / max(len(sample), 1)], [kept, len(sample)])
    return Vocabulary(np.append(first, sample).astype(np.int32), np.log(stands_for, dtype="f"))


class Batch(NamedTuple):
    """The input of one training step: rows of packed documents, and their anchors.

    Attributes:
        starts: The slot at which each token's document begins. Padding is a document of its own.
        anchors: The slots of the tokens from which a block is drafted, padded with -1.
        features: The target's hidden states at the drafter's feature layers and then at its last
            layer. If None, the step runs the target.
        vocabulary: The tokens that the softmax is taken over; all of them if None.
    """

    tokens: Int[Array | np.ndarray, "rows length"]
    is_answer: Bool[Array | np.ndarray, "rows length"]
    starts: Int[Array | np.ndarray, "rows length"]
    anchors: Int[Array | np.ndarray, "rows blocks"]
    features: Float[Array | np.ndarray, "rows length layers hidden"] | None = None
    vocabulary: Vocabulary | None = None


def pack_rows(
    rows: Sequence[Sequence[Document]], length: int, anchors: int, random: np.random.Generator
) -> Batch:
    """Lays each row's documents end to end, cuts it at `length`, and draws up to `anchors`."""
    batch = Batch(
        tokens=np.zeros((len(rows), length), np.int32),
        is_answer=np.zeros((len(rows), length), bool),
        starts=np.zeros((len(rows), length), np.int32),
        anchors=np.full((len(rows), anchors), -1, np.int32),
    )
    tokens, is_answer, starts, drawn = map(np.asarray, batch[:4])
    for row, documents in enumerate(rows):
        start, candidates = 0, []
        for document in documents:
            size = min(len(document.tokens), length - start)
            tokens[row, start : start + size] = document.tokens[:size]
            is_answer[row, start : start + size] = document.is_answer[:size]
            candidates += (start + anchor_positions(document.is_answer[:size])).tolist()
            start += size
            starts[row, start:] = start
        chosen = np.sort(random.permutation(candidates)[:anchors])
        drawn[row, : len(chosen)] = chosen
    return batch


def pack_features(rows: Sequence[Sequence[np.ndarray]], length: int) -> np.ndarray:
    """Lays the documents' features out as `pack_rows` does their tokens."""
    features = np.zeros((len(rows), length, *rows[0][0].shape[1:]), rows[0][0].dtype)
    for row, documents in zip(features, rows, strict=True):
        for document in documents:
            row[: len(document)] = document[: len(row)]
            row = row[len(document) :]
    return features


class Batches:
    """The batches of a run, indexed by step. Each epoch shuffles and packs the documents anew.

    Args:
        documents: The indices in the corpus of the documents to train on.
    """

    def __init__(
        self,
        corpus: Corpus,
        documents: np.ndarray,
        cache: FeatureCache | None,
        recipe: BatchRecipe,
        loss: LossRecipe,
        seed: int,
    ) -> None:
        self._corpus, self._documents, self._cache = corpus, documents, cache
        self._recipe, self._loss, self._seed = recipe, loss, seed
        self._epoch = functools.lru_cache(2)(self._pack_epoch)
        self._first_rows = [0]  # of each epoch

    def documents(self, step: int) -> list[list[int]]:
        """The corpus indices of the documents in each row of a step's batch."""
        count = self._recipe.rows * self._recipe.accumulate
        return [self._row(step * count + row) for row in range(count)]

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([self._seed, 1, step])
        batch = self.assemble(self.documents(step), self._recipe.anchors, random)
        counts, kept = self._corpus.counts, self._loss.vocabulary
        if kept is None or kept >= len(counts):
            return batch
        vocabulary = draw_vocabulary(
            counts, np.asarray(batch.tokens), kept, self._loss.sampled, random
        )
        return batch._replace(vocabulary=vocabulary)

    def assemble(
        self, rows: Sequence[Sequence[int]], anchors: int, random: np.random.Generator
    ) -> Batch:
        """Packs the documents with these indices, with their features if there is a cache."""
        length = self._recipe.row_length
        batch = pack_rows([[self._corpus[d] for d in row] for row in rows], length, anchors, random)
        if self._cache is None:
            return batch
        read = [[self._cache.read(self._corpus, d) for d in row] for row in rows]
        return batch._replace(features=pack_features(read, length))

    def _row(self, number: int) -> list[int]:
        while self._first_rows[-1] <= number:
            epoch = len(self._first_rows) - 1
            self._first_rows.append(self._first_rows[-1] + len(self._epoch(epoch)))
        epoch = bisect.bisect_right(self._first_rows, number) - 1
        return self._epoch(epoch)[number - self._first_rows[epoch]]

    def _pack_epoch(self, epoch: int) -> list[list[int]]:
        rows: list[list[int]] = []
        room = 0
        for document in np.random.default_rng([self._seed, 0, epoch]).permutation(self._documents):
            size = self._corpus.length[document]
            if size > room:
                rows.append([])
                room = self._recipe.row_length
            rows[-1].append(int(document))
            room -= size
        return rows
