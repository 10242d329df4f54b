"""Turns a user's choice of a tree shape into a shape and a drafter that are ready to run."""

import dataclasses
import functools
import inspect
import weakref
from typing import Any, Literal

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.fitted_file import fitted_of
from ddtree_jax.errors import InputError
from ddtree_jax.files.code import REFERENCE, load_named
from ddtree_jax.layers import conversion
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import BestFirst, NGram, NoiseAware, Shape, Shortlist, as_shape
from ddtree_jax.tree.names import parse_shape

SHORTLIST_SHARE = 6
"""A shortlist holds one in so many of the vocabulary's tokens."""

_quantised: dict[tuple[int, int, bool], Drafter] = {}

TreeChoice = Shape | Literal["auto"] | str | None


def named_shape(choice: Shape | str) -> Shape:
    if isinstance(choice, Shape):
        return choice
    if not isinstance(choice, str):
        raise InputError(f"tree cannot be {choice!r}; use a shape such as BestFirst(budget=15)")
    try:
        if own := REFERENCE.match(choice):
            named = choice[own.start("name") :]
            return parse_shape(named, {own["name"]: _as_kind(load_named(own[0]))})
        return parse_shape(choice)
    except ValueError as error:
        raise InputError(str(error)) from None


@functools.cache
def _as_kind(own: Any) -> type[Shape]:
    """The `Shape` class for a user's function or class.

    It is cached because `jit` would compile again for each new class.
    """
    if isinstance(own, type) and issubclass(own, Shape):
        return own
    if not inspect.isfunction(own):
        raise InputError(f"{own} is no shape; name a function of a draft and a budget, or a Shape")
    return as_shape(own)


def default_shape(drafter: Drafter | None) -> type[Shape]:
    """The best shape for which the drafter has the data: fitted weights, or a shortlist."""
    if drafter and drafter.metadata.shapes is not None:
        return NoiseAware
    return Shortlist if drafter and drafter.metadata.shortlist else BestFirst


def prepare_shape(target: Target, drafter: Drafter, choice: Shape | str) -> tuple[Drafter, Shape]:
    """Returns the drafter with the head that the shape needs, and the shape with its weights."""
    drafter.config.check_target(target)
    shape = default_shape(drafter)() if choice == "auto" else named_shape(choice)
    if isinstance(shape, NGram):
        fitted = shape.fitted or fitted_of(drafter)
        shape = shape.replace(fitted=replicate(fitted, target.mesh))
    return for_drafting(target, drafter, uses_shortlist(shape)), shape


def is_quantised(target: Target, drafter: Drafter) -> bool:
    """Whether the drafter runs with int8 weights and an int8 head."""
    return not drafter.exact and conversion.gains_from_int8(target.backend, target.dtype)


def quantised(target: Target, drafter: Drafter) -> Drafter:
    with_head = drafter.replace(draft_head=drafter.draft_head or drafter.head(target))
    return conversion.quantise_loaded(with_head, target.backend)


def shortlist_of(target: Target, drafter: Drafter) -> tuple[int, ...]:
    """The drafter's own shortlist, or else a guess at the most frequent tokens.

    A BPE tokenizer numbers its tokens in the order of its merges, which is about their frequency
    in its corpus. Special tokens, such as the end of a turn, often come last.
    """
    if drafter.metadata.shortlist:
        return drafter.metadata.shortlist
    size = target.config.vocab_size
    special = target.tokenizer.native.get_added_tokens_decoder() if target.tokenizer else ()
    first = [token for token in (*target.stop_ids, *special) if token < size]
    chosen = list(dict.fromkeys([*first[: size // SHORTLIST_SHARE // 2], *range(size)]))
    # Whole tiles of outputs, so that the GPU's matmul kernel can take the head.
    return tuple(sorted(chosen[: -(-size // SHORTLIST_SHARE // 8) * 8]))


def for_drafting(target: Target, drafter: Drafter, shortlist: bool = False) -> Drafter:
    """The drafter as the engine runs it: cut to its shortlist if asked, and maybe quantised.

    A quantised copy is cached while both models are alive, since every `generate` call needs it.
    """
    key = (id(drafter), id(target.output_head.linear), shortlist)
    if key in _quantised:
        return _quantised[key]
    prepared = drafter.restricted(target, shortlist_of(target, drafter)) if shortlist else drafter
    # These are static, so with them every new drafter would need programs of its own.
    bare = dataclasses.replace(drafter.metadata, shortlist=(), shapes=None)
    prepared = prepared.replace(metadata=bare)
    if is_quantised(target, drafter):
        _quantised[key] = prepared = quantised(target, prepared)
        for source in (drafter, target.output_head.linear):
            weakref.finalize(source, _quantised.pop, key, None)
    return prepared


def uses_shortlist(shape: Shape) -> bool:
    if isinstance(shape, NGram) and shape.shortlist is None:
        return bool(shape.fitted and shape.fitted.shortlist)
    return bool(shape.shortlist)


def name_in_use(shape: Shape | None, sampled: bool) -> str:
    """The shape name to report. Under greedy decoding a noise-aware tree is an n-gram tree."""
    if type(shape) is NoiseAware and shape.ngram and not sampled:
        return NGram(shortlist=shape.shortlist).name
    return shape.name if shape else "plain"
