"""Fits new weights into the structure that an engine's programs were compiled for."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import TreeChoice, named_shape, prepare_shape
from ddtree_jax.errors import InputError
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.text.tokenizer import tokenizer_identity
from ddtree_jax.tree import NGram, Shape

Arrays = TypeVar("Arrays")

_CURE = "make a new Engine for it"


def target_like(old: Target, new: Target) -> Target:
    """The new target's weights, with all else from the old one."""
    if not isinstance(new, Target):
        raise InputError(f"target cannot be a {type(new).__name__}; use what load_target returns")
    tokenizers = [each.tokenizer for each in (old, new)]
    differences = {
        "config": old.config.identity() != new.config.identity(),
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
    return placed_like(old, new)


def drafter_like(old: Drafter, new: Drafter, target: Target) -> Drafter:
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
    return placed_like(old, jax.tree.map(jnp.copy, new)).replace(metadata=metadata)


def prepared_like(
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
    return placed_like(old_drafter, prepare_shape(target, drafter, shape)[0]), shape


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


def placed_like(old: Arrays, new: Arrays) -> Arrays:
    """The new arrays, in the structure of the old ones and on their devices."""
    olds, structure = jax.tree.flatten(old)
    placed = jax.device_put(jax.tree.leaves(new), [x.sharding for x in olds])
    same: Arrays = jax.tree.unflatten(structure, placed)
    return same
