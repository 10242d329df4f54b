"""A bounded buffer of an engine's answers, with the features that verifying them has computed.

The newest answers are held out, to try drafters on. Each is trained on once newer ones replace it.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddtree_jax.engine.batches import request_key
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.files.storage import digest
from ddtree_jax.training.data.batches import Batch, pack_features, pack_rows
from ddtree_jax.training.data.corpus import Document, anchor_positions
from ddtree_jax.tree.noise import Noise

ROW_LENGTH = 512
"""The most tokens in a piece of a text, and so the furthest that a new drafter learns to read."""

HELD_OUT_ANSWERS = 12

_CONTEXT = 192  # Tokens that a piece has before its first label, if there are that many.
_MOST_PIECES_OF_AN_ANSWER = 8
_MOST_TOKENS, _MOST_BYTES = 65_536, 2**31
_MOST_REMEMBERED = 20_000
_EPOCHS = 4
# Rounds begin where a guess has failed, so their roots teach more than other positions.
_WEIGHT_OF_A_ROOT = 50.0

Features = Float[np.ndarray, "tokens layers hidden"]


@dataclasses.dataclass(eq=False)
class Piece:
    """A stretch of one text. Its features lack the last token, on which the target has not run.

    Attributes:
        roots: Where in it the engine's rounds began.
        epochs: How often it has been trained on, as anchors drawn over roots.
    """

    document: Document
    features: Features
    roots: Int[np.ndarray, " rounds"]
    epochs: float = 0.0


class Answer(NamedTuple):
    """An answer in pieces, and what a trial needs to replay the first of them.

    Attributes:
        earlier: The prompt's last tokens before the first piece.
        noise: Its sampling noise, as that of a batch of one row; None if it is greedy.
    """

    pieces: list[Piece]
    earlier: Int[np.ndarray, " tokens"]
    noise: Noise | None


def _answer_of(request: InFlight, read: Callable[[int, int], Features]) -> Answer:
    tokens = np.array([*request.job.prompt_ids, *request.token_ids], np.int32)
    given, stride = len(request.job.prompt_ids), ROW_LENGTH - _CONTEXT
    first = max(0, min(given - _CONTEXT, len(tokens) - ROW_LENGTH))
    starts = range(first, max(len(tokens) - _CONTEXT - 1, first + 1), stride)
    pieces, roots = [], given + np.cumsum([0, *request.rounds[:-1]])
    for start in starts[:_MOST_PIECES_OF_AN_ANSWER]:
        place = np.arange(start, min(start + ROW_LENGTH, len(tokens)))
        is_answer = place >= (given if start == first else start + _CONTEXT)
        features = read(start, int(place[-1])).astype(jnp.bfloat16)
        own = np.intersect1d(roots - start, anchor_positions(is_answer))
        pieces.append(Piece(Document(tokens[place], is_answer), features, own))
    temperature = np.array([request.job.request.temperature], np.float32)
    noise = Noise(jnp.asarray(request_key(request.job))[None], jnp.asarray(temperature))
    earlier = tokens[max(0, first - ROW_LENGTH) : first]
    return Answer(pieces, earlier, noise if temperature[0] else None)


class Traffic:
    """The held-out answers, and the pieces that are trained on.

    Attributes:
        seen: Digests of the latest answers, so that no answer is learnt or tried twice.
        uncounted: The documents that have left the held-out ones since `take_uncounted`.
        released: The last few answers that have left them.
        arrived: How many answers have been taken.
    """

    def __init__(self, seen: Iterable[str] = ()) -> None:
        self.held_out: collections.deque[Answer] = collections.deque()
        self.pieces: collections.deque[Piece] = collections.deque()
        self.seen = dict.fromkeys(seen)
        self.uncounted: collections.deque[Document] = collections.deque(maxlen=_MOST_REMEMBERED)
        self.released: collections.deque[Answer] = collections.deque(maxlen=HELD_OUT_ANSWERS)
        self.arrived = self._tokens = 0
        self._held_out_digests: collections.deque[str] = collections.deque()

    def add(self, request: InFlight, read: Callable[[int, int], Features]) -> None:
        """Takes a finished request. `read` gives its features for a span of positions."""
        name = digest([request.job.prompt_ids, request.token_ids])
        if len(request.token_ids) < 2 or name in self.seen or name in self._held_out_digests:
            return
        self.held_out.append(_answer_of(request, read))
        self._held_out_digests.append(name)
        self.arrived += 1
        if len(self.held_out) > HELD_OUT_ANSWERS:
            self.seen[self._held_out_digests.popleft()] = None
            if len(self.seen) > _MOST_REMEMBERED:
                del self.seen[next(iter(self.seen))]
            self.released.append(self.held_out.popleft())
            for piece in self.released[-1].pieces:
                self._keep(piece)

    def _keep(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.uncounted.append(piece.document)
        self._tokens += len(piece.features)
        while self._tokens > min(_MOST_TOKENS, _MOST_BYTES // piece.features[0].nbytes):
            self._tokens -= len(self.pieces.popleft().features)

    def take_uncounted(self) -> list[Document]:
        documents = list(self.uncounted)
        self.uncounted.clear()
        return documents

    def token_shares(self, vocab_size: int) -> np.ndarray:
        """Each token's share of the answers in the buffer."""
        answers = [piece.document.tokens[piece.document.is_answer] for piece in self.pieces]
        tokens = np.concatenate([np.zeros(0, np.int32), *answers])
        return np.bincount(tokens, minlength=vocab_size) / max(len(tokens), 1)

    @property
    def has_more_to_teach(self) -> bool:
        return any(piece.epochs < _EPOCHS for piece in self.pieces)

    def next_batch(self, rows: int, anchors: int, random: np.random.Generator) -> Batch:
        """A batch of the pieces that have been trained on least."""
        shuffled = [self.pieces[n] for n in random.permutation(len(self.pieces))]
        packed = list(_rows_of(sorted(shuffled, key=lambda piece: piece.epochs), rows))
        for row in packed:
            share = anchors / max(sum(len(piece.roots) for piece in row), anchors)
            for piece in row:
                piece.epochs += share
        return batch_of(packed, anchors, random)


def _rows_of(pieces: list[Piece], rows: int) -> Iterator[list[Piece]]:
    """Fills so many rows from the front of the list, and goes round it again if it is short."""
    waiting = collections.deque(pieces)
    for _ in range(rows):
        row: list[Piece] = []
        room = ROW_LENGTH
        while len(row) < len(pieces) and (size := len(waiting[0].document.tokens)) <= room:
            row.append(waiting[0])
            waiting.rotate(-1)
            room -= size
        yield row


def batch_of(rows: list[list[Piece]], anchors: int, random: np.random.Generator) -> Batch:
    documents = [[piece.document for piece in row] for row in rows]
    features = [[np.pad(x.features, [(0, 1), (0, 0), (0, 0)]) for x in row] for row in rows]
    drawn = np.stack([_draw_anchors(row, anchors, random) for row in rows])
    batch = pack_rows(documents, ROW_LENGTH, anchors, random)
    return batch._replace(anchors=drawn, features=pack_features(features, ROW_LENGTH))


def _draw_anchors(row: list[Piece], count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` positions of a packed row, in rising order and padded with -1."""
    weights, start = np.zeros(ROW_LENGTH), 0
    for piece in row:
        weights[start + anchor_positions(piece.document.is_answer)] = 1
        weights[start + piece.roots] = _WEIGHT_OF_A_ROOT
        start += len(piece.document.tokens)
    size = min(count, int(np.count_nonzero(weights)))
    chosen = np.sort(random.choice(ROW_LENGTH, size, replace=False, p=weights / weights.sum()))
    return np.pad(chosen, (0, count - size), constant_values=-1).astype(np.int32)


def blank_answer(layers: int, hidden_size: int) -> Answer:
    """An answer that means nothing, to compile with."""
    document = Document(np.zeros(3, np.int32), np.array([False, True, True]))
    piece = Piece(document, np.ones((2, layers, hidden_size), jnp.bfloat16), np.array([1]))
    return Answer([piece], np.zeros(0, np.int32), None)
