"""From a user's choice of a shape to one that is ready to run with a drafter."""

import contextlib
import functools
import inspect
import io
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.loading import SHAPES_FILE
from ddtree_jax.errors import InputError
from ddtree_jax.files import write_atomically
from ddtree_jax.files.code import REFERENCE, load_named
from ddtree_jax.layers import packing
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import BestFirst, NGram, NoiseAware, Shape, Shortlist, as_shape
from ddtree_jax.tree.evidence import LINEAR_FEATURES, SITUATIONS
from ddtree_jax.tree.fitted import MODELS, Fitted
from ddtree_jax.tree.names import parse_shape
from ddtree_jax.tree.network import Network
from ddtree_jax.tree.ngrams import Counts

_FITTED_VERSION = 2
_BY_TRAINING = "by_training"
_quickened: dict[tuple[int, int, bool], Drafter] = {}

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
    """Once for each function, since `jit` tells shapes apart by their classes."""
    if isinstance(own, type) and issubclass(own, Shape):
        return own
    if not inspect.isfunction(own):
        raise InputError(f"{own} is no shape; name a function of a draft and a budget, or a Shape")
    return as_shape(own)


def default_shape(drafter: Drafter | None) -> type[Shape]:
    """The best one that the drafter comes prepared for."""
    if drafter and drafter.metadata.shapes is not None:
        return NoiseAware
    return Shortlist if drafter and drafter.metadata.shortlist else BestFirst


def prepare_shape(target: Target, drafter: Drafter, choice: Shape | str) -> tuple[Drafter, Shape]:
    """The drafter with the head that the shape asks for, and the shape with its weights."""
    drafter.config.check_target(target)
    shape = default_shape(drafter)() if choice == "auto" else named_shape(choice)
    if isinstance(shape, NGram):
        fitted = shape.fitted or fitted_of(drafter)
        shape = shape.replace(fitted=replicate(fitted, target.mesh))
    if uses_shortlist(shape) and not drafter.metadata.shortlist:
        raise InputError("this drafter has no shortlist; use a shape without one")
    return quickened(target, drafter, uses_shortlist(shape)), shape


def is_rounded(target: Target, drafter: Drafter) -> bool:
    """Whether it runs with int8 weights and an int8 head, which the kernels make quicker."""
    return target.on_kernels and not drafter.exact


def quickened(target: Target, drafter: Drafter, shortlist: bool = False) -> Drafter:
    """Made once while both models live, since every call of `generate` asks for it."""
    key = (id(drafter), id(target.output_head.linear), shortlist)
    if key in _quickened:
        return _quickened[key]
    quick = drafter.restricted(target, drafter.metadata.shortlist) if shortlist else drafter
    if is_rounded(target, drafter):
        quick = quick.replace(draft_head=quick.draft_head or quick.head(target))
        _quickened[key] = quick = packing.quantise_loaded(quick)
        for source in (drafter, target.output_head.linear):
            weakref.finalize(source, _quickened.pop, key, None)
    return quick


def uses_shortlist(shape: Shape) -> bool:
    if isinstance(shape, NGram) and shape.shortlist is None:
        return bool(shape.fitted and shape.fitted.shortlist)
    return bool(shape.shortlist)


def name_in_use(shape: Shape | None, sampled: bool) -> str:
    """With no noise to be aware of, a noise-aware tree is the n-gram tree."""
    if type(shape) is NoiseAware and shape.ngram and not sampled:
        return NGram(shortlist=shape.shortlist).name
    return shape.name if shape else "plain"


def write_fitted(path: Path, fitted: Fitted, by_training: bool = False) -> None:
    arrays = {"version": _FITTED_VERSION, "shortlist": fitted.shortlist, **fitted.weights}
    if by_training:
        arrays[_BY_TRAINING] = True
    if fitted.counts:
        arrays |= {"table": fitted.counts.table, "total": fitted.counts.total}
    for model, network in (fitted.networks or {}).items():
        arrays |= {f"{model}.{part}": values for part, values in vars(network).items()}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **jax.tree.map(np.asarray, arrays))
    write_atomically(path, content.getvalue())


def is_by_training(path: Path) -> bool:
    """Whether `ddtree train` wrote it, and so can again."""
    with contextlib.suppress(OSError, zipfile.error), zipfile.ZipFile(path) as file:
        return f"{_BY_TRAINING}.npy" in file.namelist()
    return False


def fitted_of(drafter: Drafter) -> Fitted:
    content, path = drafter.metadata.shapes, drafter.metadata.folder / SHAPES_FILE
    if content is None:
        return Fitted.guess()
    cure = "make it again with `ddtree fit`, or delete it"
    try:
        with (
            zipfile.ZipFile(io.BytesIO(content)),
            np.load(io.BytesIO(content), allow_pickle=False) as file,
        ):
            arrays = dict(file)
        if not 1 <= (version := int(arrays["version"])) <= _FITTED_VERSION:
            raise ValueError(
                f"it has format {version}, and this release reads up to {_FITTED_VERSION}"
            )

        def numbers(name: str, shape: tuple[int, ...]) -> Any:
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"its {name} is not {' by '.join(map(str, shape))} finite numbers")
            return arrays[name].astype(np.float32)

        def network(model: str) -> Network:
            return Network(**{k: numbers(f"{model}.{k}", v) for k, v in Network.shapes().items()})

        weights = {name: numbers(name, (len(SITUATIONS), len(LINEAR_FEATURES))) for name in MODELS}
        has_networks = any("." in name for name in arrays)
        networks = {model: network(model) for model in MODELS} if has_networks else None
        counts = Counts(arrays["table"], arrays["total"]) if "table" in arrays else None
        if counts and not counts.is_sound():
            raise ValueError("its counts are malformed")
        return Fitted(weights, counts, bool(arrays["shortlist"]), networks)
    except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.error, zlib.error) as error:
        raise InputError(f"{path} cannot be used ({error}); {cure}") from error
