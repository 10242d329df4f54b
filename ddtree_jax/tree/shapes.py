"""Shapes: values that turn a draft into a tree."""

import dataclasses
import itertools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from flax import struct
from jaxtyping import Array

from ddtree_jax.tree.draft import OWN, Draft, Scoring, Selector
from ddtree_jax.tree.growth import Frontier, grow
from ddtree_jax.tree.record import Tree


def option(default: Any) -> Any:
    """Declares a setting of a shape.

    It is a static field, and shows in the shape's name if it differs from the default.
    """
    return struct.field(pytree_node=False, default=default, kw_only=True)


class Shape(struct.PyTreeNode):
    """The base class of tree shapes. Use `as_shape`, or subclass it and define `__call__`.

    That takes a `Draft`, and returns a `Tree` of at most `self.budget` drafts.

    Attributes:
        budget: The number of draft nodes in every round, not counting the root. With None, the
            engine chooses, and sets this field before it calls the shape.
        shortlist: Whether to draft only the drafter's frequent tokens, which makes its head cheap.
        nested: Whether each tree is a prefix of the tree at any greater budget. Replay then
            builds one tree for all budgets. A class that defines `__call__` does not inherit it.
    """

    budget: int | None = struct.field(pytree_node=False, default=None)
    shortlist: bool | None = option(False)
    nested: ClassVar[bool] = False
    kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kind = vars(cls).get("kind", cls.__name__)
        cls.nested = vars(cls).get("nested", cls.nested and "__call__" not in vars(cls))

    @classmethod
    def options(cls) -> dict[str, Any]:
        """The shape's settings with their defaults: all static fields except the budget."""
        fields = (f for f in dataclasses.fields(cls) if not f.metadata.get("pytree_node", True))
        return {field.name: field.default for field in fields if field.name != "budget"}

    @property
    def name(self) -> str:
        """The shape's name and changed settings, as `--shape` takes them."""
        changed = [
            f"{key}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}".lower()
            for key, default in self.options().items()
            if (value := getattr(self, key)) != default
        ]
        return f"{self.kind}:{','.join(changed)}" if changed else self.kind

    @property
    def size(self) -> int:
        """The budget, which must have been set by now."""
        if self.budget is None:
            raise ValueError(f"give the shape a budget, as in {type(self).__name__}(budget=15)")
        return self.budget

    @property
    def scoring(self) -> Scoring:
        """The rule that it passes to `Draft.top`. Replay computes one top-k for each rule."""
        return OWN

    def full_size(self, slots: int) -> int | None:
        """The budget at which the tree stops growing, or None if it has no natural size."""
        return None

    def __call__(self, draft: Draft) -> Tree:
        raise NotImplementedError


def as_shape(function: Callable[[Draft, int], Tree]) -> type[Shape]:
    """Turns `function(draft, budget)` into a subclass of `Shape`, to be called with a budget."""
    members = {"__call__": lambda self, draft: function(draft, self.size)}
    about = {"__doc__": function.__doc__, "__module__": function.__module__}
    return type(function.__name__, (Shape,), members | about)


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"a shape's {name} cannot be {value!r}; use a whole number from 1")


class BestFirst(Shape):
    """The `budget` most probable paths: the tree of the DDTree paper (arXiv 2604.12989).

    Attributes:
        depth: A limit on the length of a path.
        width: A limit on the children of a node.
        temperature: Divides the drafter's logits. Below 1 trees get deeper; above, wider.
    """

    depth: int | None = option(None)
    width: int | None = option(None)
    temperature: float = option(1.0)
    kind, nested = "best-first", True

    def __post_init__(self) -> None:
        for name in ("depth", "width"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not isinstance(self.temperature, int | float) or not 0 < self.temperature < math.inf:
            raise ValueError(
                f"a shape's temperature cannot be {self.temperature!r}; use a number above 0"
            )

    @property
    def scoring(self) -> Scoring:
        return Scoring(float(self.temperature))

    def __call__(self, draft: Draft) -> Tree:
        children = draft.children(min(self.size, self.width or self.size), self.scoring)
        depth = min(draft.slots, self.depth or draft.slots)
        # Only a table of scores is cheap to evaluate on paths that the tree will not hold.
        loop = not isinstance(draft.selector, Selector | None)
        return grow(
            draft.root, children, budget=self.size, depth=depth, loop=loop, floor=draft.floor
        )


class Shortlist(BestFirst):
    """Best-first among the drafter's frequent tokens."""

    shortlist: bool | None = option(True)
    kind = "shortlist"


class Chain(Shape):
    """The first choice in every slot, as in DFlash. With no budget, the whole block."""

    kind, nested = "chain", True

    def full_size(self, slots: int) -> int:
        return slots

    def __call__(self, draft: Draft) -> Tree:
        length = draft.slots if self.budget is None else min(self.budget, draft.slots)
        return grow(draft.root, draft.children(1), budget=length, depth=length)


class Widths(Shape):
    """A fixed pattern: a node at depth `d` has `widths[d]` children.

    With no budget, the whole pattern; with a smaller one, its most probable nodes.
    """

    widths: tuple[int, ...] = option((3, 2, 1, 1))
    kind, nested = "widths", True

    def __post_init__(self) -> None:
        widths = self.widths if isinstance(self.widths, tuple | list) else [self.widths]
        for width in widths or [self.widths]:
            check_count("widths", width)
        object.__setattr__(self, "widths", tuple(widths))

    def full_size(self, slots: int) -> int:
        return sum(itertools.accumulate(self.widths[:slots], operator.mul))

    def __call__(self, draft: Draft) -> Tree:
        whole = self.full_size(draft.slots)
        budget = whole if self.budget is None else min(self.budget, whole)
        widest = draft.children(min(max(self.widths), budget))

        def children(depth: int, frontier: Frontier) -> tuple[Array, Array]:
            tokens, log_probs = widest(depth, frontier)
            return tokens[..., : self.widths[depth]], log_probs[..., : self.widths[depth]]

        return grow(draft.root, children, budget=budget, depth=min(draft.slots, len(self.widths)))


class Beam(Shape):
    """A beam search that keeps `width` paths at each depth, cut to the `budget` best nodes."""

    width: int = option(4)
    kind, nested = "beam", True

    def __post_init__(self) -> None:
        check_count("width", self.width)

    def __call__(self, draft: Draft) -> Tree:
        children = draft.children(min(self.width, self.size))
        return grow(draft.root, children, budget=self.size, depth=draft.slots, beam=self.width)
