"""The models that an engine decodes with, and how new weights are fitted into its programs."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import TreeChoice, named_shape, prepare_shape
from ddtree_jax.errors import InputError
from ddtree_jax.layers.attention import attention_heads
from ddtree_jax.ops.attention.entry import resolve_implementation
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target, routing_of
from ddtree_jax.text.tokenizer import tokenizer_identity
from ddtree_jax.tree import NGram, Oracle, Shape

Arrays = TypeVar("Arrays")

_CURE = "make a new Engine for it"


class Models(NamedTuple):
    """An engine's models, as the user gave them and as its programs take them.

    Attributes:
        target: `given_target`, with its attention chosen.
        drafter, shape: As `prepare_shape` gives them for `choice`; None for plain decoding.
    """

    given_target: Target
    given_drafter: Drafter | None
    choice: TreeChoice
    target: Target
    drafter: Drafter | None
    shape: Shape | None

    @classmethod
    def of(
        cls, target: Target, drafter: Drafter | None, choice: TreeChoice, attention: str
    ) -> "Models":
        given = prepared = shape = None
        if drafter is not None and choice is not None:
            given, (prepared, shape) = drafter, prepare_shape(target, drafter, choice)
        if isinstance(shape, Oracle):
            raise InputError("the oracle needs the answer in advance; use it in `ddtree ablate`")
        attention = resolve_attention(attention, target, prepared, shape)
        return cls(target, given, choice, target.replace(attention=attention), prepared, shape)

    def with_weights(self, target: Target | None, drafter: Drafter | None) -> "Models":
        """The same models with new weights, which the compiled programs can take."""
        models = self
        if target is not None:
            models = self._replace(given_target=target, target=_target_like(self.target, target))
        if not (self.given_drafter and self.drafter and self.shape):
            return models
        given = self.given_drafter
        if drafter is not None:
            given = _drafter_like(given, drafter, models.target)
        old = self.drafter, self.shape
        prepared, shape = _prepared_like(old, models.target, given, self.choice)
        return models._replace(given_drafter=given, drafter=prepared, shape=shape)

    def with_learnt(self, drafter: Drafter) -> "Models":
        """The models with a learnt drafter. One of another kind needs programs of its own."""
        new: Any = prepare_shape(self.given_target, drafter, self.choice or "auto")
        if is_same_structure(old := (self.drafter, self.shape), new):
            new = _placed_like(old, new)
        return self._replace(given_drafter=drafter, drafter=new[0], shape=new[1])

    def shares_programs_with(self, other: "Models") -> bool:
        return is_same_structure((self.drafter, self.shape), (other.drafter, other.shape))

    def shape_at(self, budget: int) -> Shape | None:
        """The shape of a round that verifies so many drafts; None for a plain step."""
        return self.shape.replace(budget=budget) if self.shape and budget else None


def resolve_attention(
    name: str, target: Target, drafter: Drafter | None, tree: Shape | None
) -> str:
    if name == "auto" and target.backend.packs_weights:
        return target.backend.attention  # Only with it does a token have the same bits in any tree.
    heads = attention_heads(target, drafter)
    return resolve_implementation(name, heads=heads, nodes=usual_nodes(tree), dtype=target.dtype)


def usual_nodes(tree: Any) -> int:
    """The size of tree to choose an attention kernel for, given a shape, its name or None."""
    return 1 if tree is None else 1 + (getattr(tree, "budget", None) or 63)


def _target_like(old: Target, new: Target) -> Target:
    """The new target's weights, with all else from the old one."""
    if not isinstance(new, Target):
        raise InputError(f"target cannot be a {type(new).__name__}; use what load_target returns")
    tokenizers = [each.tokenizer for each in (old, new)]
    differences = {
        "config": old.config.identity() != new.config.identity(),
        "routing of experts": routing_of(old) != routing_of(new),
        "mesh": old.mesh != new.mesh,
        "stop tokens": old.stop_ids != new.stop_ids,
        "tokenizer": len({tokenizer_identity(each) for each in set(tokenizers)}) > 1,
    }
    if other := next((name for name, differs in differences.items() if differs), None):
        raise InputError(f"the new target differs from the engine's in its {other}; {_CURE}")
    if other := _difference(old, new):
        raise InputError(
            f"the new target has {other}; load it with the same dtype and weights, from tensors of "
            f"the same types, or {_CURE}"
        )
    return _placed_like(old, new)


def _drafter_like(old: Drafter, new: Drafter, target: Target) -> Drafter:
    """A copy of the new drafter, with the old one's block and window.

    It is a copy since a training loop may donate the arrays. It has the old shortlist unless its
    own is as long.
    """
    if not isinstance(new, Drafter):
        raise InputError(f"drafter cannot be a {type(new).__name__}; use a Drafter")
    new = new.for_decoding(target)
    new = new.with_block_size(old.depth + 1) if new.depth > old.depth else new
    if type(new) is type(old) and _difference(old, new):  # Training keeps weights in float32.
        new = new.astype(target.dtype)
    settings = [
        (x.kind, x.depth, x.config.identity(), x.config.added_in(x.config)) for x in (old, new)
    ]
    if other := "another kind or config" if settings[0] != settings[1] else _difference(old, new):
        raise InputError(f"the new drafter has {other}; {_CURE}")
    shortlist = new.metadata.shortlist
    if len(shortlist) != len(old.metadata.shortlist):
        if shortlist and old.metadata.shortlist:
            log.info("The engine keeps its shortlist, since the new one has another length")
        shortlist = old.metadata.shortlist
    changes: dict[str, Any] = {"shapes": new.metadata.shapes, "folder": new.metadata.folder}
    metadata = dataclasses.replace(old.metadata, shortlist=shortlist, **changes)
    return _placed_like(old, jax.tree.map(jnp.copy, new)).replace(metadata=metadata)


def _prepared_like(
    old: tuple[Drafter, Shape], target: Target, drafter: Drafter, choice: TreeChoice
) -> tuple[Drafter, Shape]:
    """As `prepare_shape`, for the shape in use. It takes the drafter's fitted weights if it can."""
    old_drafter, shape = old
    asked = None if choice in (None, "auto") else named_shape(choice or "")
    if isinstance(shape, NGram) and drafter.metadata.shapes and not getattr(asked, "fitted", None):
        _, fresh = prepare_shape(target, drafter, shape.replace(fitted=None))
        if is_same_structure(shape, fresh):
            shape = fresh
        else:
            log.info("The engine keeps its fitted shapes, since the new ones have other sizes")
    return _placed_like(old_drafter, prepare_shape(target, drafter, shape)[0]), shape


def is_same_structure(old: Any, new: Any) -> bool:
    """Whether programs that were compiled for the one also take the other."""
    structure: Any = jax.tree.structure(old)
    return structure == jax.tree.structure(new) and not _difference(old, new)


def _difference(old: Any, new: Any) -> str:
    """The first way in which two models' arrays differ in place, shape or type; empty if none."""
    olds, news = (
        {
            jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}"
            for path, x in jax.tree.leaves_with_path(model)
        }
        for model in (old, new)
    )
    for path in olds | news:
        if (was := olds.get(path, "nothing")) != (now := news.get(path, "nothing")):
            return f"{now} at {path.lstrip('.')}, where the engine's has {was}"
    return ""


def _placed_like(old: Arrays, new: Arrays) -> Arrays:
    """The new arrays, in the structure of the old ones and on their devices."""
    olds, structure = jax.tree.flatten(old)
    placed = jax.device_put(jax.tree.leaves(new), [x.sharding for x in olds])
    same: Arrays = jax.tree.unflatten(structure, placed)
    return same
