"""Reads and writes a drafter's shapes.npz: the fitted weights of the n-gram tree shapes.

Format 2 added the networks.
"""

import contextlib
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.loading import BUNDLED_DRAFTER, SHAPES_FILE
from ddtree_jax.errors import InputError
from ddtree_jax.files import write_atomically
from ddtree_jax.tree.evidence import LINEAR_FEATURES, SITUATIONS
from ddtree_jax.tree.fitted import MODELS, Fitted
from ddtree_jax.tree.network import Network
from ddtree_jax.tree.ngrams import Counts

_VERSION = 2
_BY_TRAINING = "by_training"


def write_fitted(path: Path, fitted: Fitted, by_training: bool = False) -> None:
    write_atomically(path, fitted_bytes(fitted, by_training))


def fitted_bytes(fitted: Fitted, by_training: bool = False) -> bytes:
    arrays = {"version": _VERSION, "shortlist": fitted.shortlist, **fitted.weights}
    if by_training:
        arrays[_BY_TRAINING] = True
    if fitted.counts:
        arrays |= {"table": fitted.counts.table, "total": fitted.counts.total}
    for model, network in (fitted.networks or {}).items():
        arrays |= {f"{model}.{part}": values for part, values in vars(network).items()}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **jax.tree.map(np.asarray, arrays))
    return content.getvalue()


def is_by_training(path: Path) -> bool:
    """Whether `ddtree train` wrote the file, in which case it is safe to overwrite."""
    with contextlib.suppress(OSError, zipfile.error), zipfile.ZipFile(path) as file:
        return f"{_BY_TRAINING}.npy" in file.namelist()
    return False


def fitted_of(drafter: Drafter) -> Fitted:
    content, path = drafter.metadata.shapes, drafter.metadata.folder / SHAPES_FILE
    return Fitted.guess() if content is None else _parse(content, path)


def bundled_fitted() -> Fitted:
    return _parse((path := BUNDLED_DRAFTER / SHAPES_FILE).read_bytes(), path)


def _parse(content: bytes, path: Path) -> Fitted:
    cure = "make it again with `ddtree fit`, or delete it"
    try:
        with (
            zipfile.ZipFile(io.BytesIO(content)),
            np.load(io.BytesIO(content), allow_pickle=False) as file,
        ):
            arrays = dict(file)
        if not 1 <= (version := int(arrays["version"])) <= _VERSION:
            raise ValueError(f"it has format {version}, and this release reads up to {_VERSION}")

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
