"""What speculation did for an answer."""

from typing import NamedTuple

from ddtree_jax.engine.reply import Reply


class Drafts(NamedTuple):
    """For each round that was not plain: how deep it accepted, and its budget of nodes."""

    accepted: list[int]
    proposed: list[int]

    @classmethod
    def of(cls, *replies: Reply) -> "Drafts":
        rounds = [
            pair for r in replies for pair in zip(r.rounds, r.budgets, strict=True) if pair[1]
        ]
        return cls([length - 1 for length, _ in rounds], [budget for _, budget in rounds])
