"""From a user's choice of a shape to one that is ready to run with a drafter."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from ddtree_jax.errors import InputError
from ddtree_jax.files import write_atomically
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.drafter_config import check_pair
from ddtree_jax.models.loading import SHAPES_FILE
from ddtree_jax.models.mesh import replicate
from ddtree_jax.models.target import Target
from ddtree_jax.tree import BestFirst, NGram, NoiseAware, Shape, Shortlist
from ddtree_jax.tree.evidence import FEATURES, SITUATIONS
from ddtree_jax.tree.fitted import MODELS, Fitted
from ddtree_jax.tree.names import parse_shape
from ddtree_jax.tree.ngrams import Counts

_FITTED_VERSION = 1

TreeChoice = Shape | Literal["auto"] | str | None


def named_shape(choice: Shape | str) -> Shape:
    if isinstance(choice, Shape):
        return choice
    if not isinstance(choice, str):
        raise InputError(f"tree cannot be {choice!r}; use a shape such as BestFirst(budget=15)")
    try:
        return parse_shape(choice)
    except ValueError as error:
        raise InputError(str(error)) from None


def default_shape(drafter: Drafter | None) -> type[Shape]:
    """The best one that the drafter comes prepared for."""
    if drafter and _fitted_path(drafter):
        return NoiseAware
    return Shortlist if drafter and drafter.config.shortlist else BestFirst


def prepare_shape(target: Target, drafter: Drafter, choice: Shape | str) -> tuple[Drafter, Shape]:
    """The drafter with the head that the shape asks for, and the shape with its weights."""
    check_pair(drafter.config, target.config)
    shape = default_shape(drafter)() if choice == "auto" else named_shape(choice)
    if isinstance(shape, NGram):
        path = _fitted_path(drafter)
        fitted = shape.fitted or (read_fitted(path) if path else Fitted.guess())
        shape = shape.replace(fitted=replicate(fitted, target.mesh))
    if uses_shortlist(shape):
        if not drafter.config.shortlist:
            raise InputError("this drafter has no shortlist; use a shape without one")
        drafter = drafter.restricted(target, drafter.config.shortlist)
    return drafter, shape


def uses_shortlist(shape: Shape) -> bool:
    if isinstance(shape, NGram) and shape.shortlist is None:
        return bool(shape.fitted and shape.fitted.shortlist)
    return bool(shape.shortlist)


def name_in_use(shape: Shape | None, sampled: bool) -> str:
    """With no noise to be aware of, a noise-aware tree is the n-gram tree."""
    if type(shape) is NoiseAware and shape.ngram and not sampled:
        return NGram(shortlist=shape.shortlist).name
    return shape.name if shape else "plain"


def _fitted_path(drafter: Drafter) -> Path | None:
    folder = drafter.config.folder
    return folder / SHAPES_FILE if folder and (folder / SHAPES_FILE).exists() else None


def write_fitted(path: Path, fitted: Fitted) -> None:
    arrays = {"version": _FITTED_VERSION, "shortlist": fitted.shortlist, **fitted.weights}
    if fitted.counts:
        arrays |= {"table": fitted.counts.table, "total": fitted.counts.total}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **jax.tree.map(np.asarray, arrays))
    write_atomically(path, content.getvalue())


def read_fitted(path: Path) -> Fitted:
    cure = "make it again with `ddtree fit`, or delete it"
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        if (version := int(arrays["version"])) != _FITTED_VERSION:
            raise ValueError(f"it has format {version}, and this release reads {_FITTED_VERSION}")
        weights = {name: arrays[name].astype(np.float32) for name in MODELS}
        size = (len(SITUATIONS), len(FEATURES))
        if not all(x.shape == size and np.isfinite(x).all() for x in weights.values()):
            raise ValueError(f"its weights are not {size[0]} by {size[1]} finite numbers")
        counts = Counts(arrays["table"], arrays["total"]) if "table" in arrays else None
        if counts and not counts.is_sound():
            raise ValueError("its counts are malformed")
        return Fitted(weights, counts, bool(arrays["shortlist"]))
    except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.error, zlib.error) as error:
        raise InputError(f"{path} cannot be used ({error}); {cure}") from error
