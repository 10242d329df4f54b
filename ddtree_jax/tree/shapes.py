"""Shapes: values that turn a draft into a tree."""

from flax import struct

from ddtree_jax.tree.draft import Draft
from ddtree_jax.tree.growth import grow
from ddtree_jax.tree.record import Tree


class Shape(struct.PyTreeNode):
    """How a tree is grown. Subclass it and define `__call__`; arrays may be fields.

    Attributes:
        budget: Draft nodes in every round, not counting the root. With None, the engine
            chooses, and sets this field before it calls the shape.
    """

    budget: int | None = struct.field(pytree_node=False, default=None)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def size(self) -> int:
        """The budget, once there is one."""
        if self.budget is None:
            raise ValueError(f"give the shape a budget, as in {type(self).__name__}(budget=15)")
        return self.budget

    def __call__(self, draft: Draft) -> Tree:
        raise NotImplementedError


class BestFirst(Shape):
    """The `budget` most probable paths: the tree of the DDTree paper (arXiv 2604.12989)."""

    @property
    def name(self) -> str:
        return "best-first"

    def __call__(self, draft: Draft) -> Tree:
        return grow(draft.root, draft.children(self.size), budget=self.size, depth=draft.slots)


class Shortlist(BestFirst):
    """Best-first among a drafter's frequent tokens; the engine restricts its head to them."""

    @property
    def name(self) -> str:
        return "shortlist"


class Chain(Shape):
    """The first choice in every slot, as in DFlash. With no budget, the whole block."""

    @property
    def name(self) -> str:
        return "chain"

    def __call__(self, draft: Draft) -> Tree:
        length = draft.slots if self.budget is None else min(self.budget, draft.slots)
        return grow(draft.root, draft.children(1), budget=length, depth=length)
