"""Finds a path's last tokens earlier in the request's own text, and the tokens that followed.

The fitted shapes, the drafter `lookup` and a grammar's search all copy from the text through this.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

LONGEST = 16
"""A longer match counts as one of this length."""

LENGTHS = (0, 1, 2, 3, 4, 8)
KINDS = (*(f"match_{n}" for n in LENGTHS), "alike", "very_alike", "resumed", "recent")
"""The ways in which `Matches.votes` weighs a position."""

# The likeness that the nearest matching token adds, and the factor by which that falls for each
# token further back.
_NEAREST_LIKENESS, _LIKENESS_DECAY = 1.3, 0.87
_FADING = 0.25  # a vote is divided by its position's distance, raised to this power
_RECENT = 24


class Matches(NamedTuple):
    """For each position of a text, how well the tokens before it match the end of a history.

    Attributes:
        length: How many tokens match before the first that differs. Padding gets -1.
        likeness: A weighted count of all the tokens that match, also beyond one that differs, so
            that a copy survives a changed number or name.
    """

    length: Int[Array, "*paths window"]
    likeness: Float[Array, "*paths window"]

    @classmethod
    def of(cls, text: Int[Array, " window"], history: Int[Array, "*paths n"]) -> "Matches":
        """Compares `text` with each path's `history`. Both are padded with -1.

        NumPy arrays stay on the host.
        """
        size = history.shape[-1]
        xp = np if isinstance(text, np.ndarray) and isinstance(history, np.ndarray) else jnp
        padded, unbroken = xp.concatenate([xp.full(size, -1, text.dtype), text]), text >= 0
        length, likeness = xp.where(unbroken, 0, -1), xp.zeros(len(text))
        for back in range(1, size + 1):
            earlier = padded[size - back : -back]
            same = (earlier == history[..., -back, None]) & (earlier >= 0)
            unbroken = unbroken & same
            length = length + unbroken
            likeness = likeness + same * (_NEAREST_LIKENESS * _LIKENESS_DECAY ** (back - 1))
        return cls(length, likeness)

    def best_copy(
        self, text: Int[Array, " window"], guesses: Int[Array, "*paths candidates"]
    ) -> Int[Array, "paths 1"]:
        """The token after the longest and latest match, if it is not among `guesses`; or -1."""
        is_new = (text[:, None] != guesses[..., None, :]).all(-1)
        rank = self.length * len(text) + jnp.arange(len(text))
        best = jnp.where(is_new & (self.length > 0), rank, -1).max(-1, keepdims=True)
        return jnp.where(best >= 0, text[best % len(text)], -1)

    def votes(self, distance: Int[Array, " window"]) -> Float[Array, "paths kinds window"]:
        """Each position's vote for the token that it holds, in each of `KINDS`."""
        is_text = self.length >= 0
        alike = jnp.where(is_text, jnp.exp(self.likeness - _FADING * jnp.log(distance)), 0)
        rows = [self.length >= n for n in LENGTHS]
        rows += [alike, alike**2, alike**2 * (self.length == 0), is_text & (distance <= _RECENT)]
        return jnp.stack(rows, axis=1, dtype=jnp.float32)
