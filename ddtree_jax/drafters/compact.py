"""A compact checkpoint, with a drafter's matrices quantised to int8 and dequantised on loading.

The file has a name of its own, so that no other program mistakes its int8 values for weights.
"""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ddtree_jax.errors import InputError
from ddtree_jax.files.tensors import DamagedError, read_header, write_tensors
from ddtree_jax.layers.checkpoint import WEIGHTS_FILE

COMPACT_FILE = "compact.safetensors"

_VERSION = "1"
_SCALES = (".row_scale", ".column_scale")


def is_compact(folder: Path) -> bool:
    return (folder / COMPACT_FILE).exists() and not (folder / WEIGHTS_FILE).exists()


def write_compact(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    stored = {}
    for name, values in tensors.items():
        if values.ndim != 2 or not jnp.issubdtype(values.dtype, jnp.floating):
            stored[name] = values
            continue
        # Columns are scaled first: those that read the target's features differ a thousandfold.
        values = values.astype(np.float32)
        columns = _scale(np.sqrt(np.square(values).mean(0, keepdims=True)))
        rows = _scale(np.abs(values / columns).max(1, keepdims=True) / 127)
        stored[name] = np.rint(values / columns / rows).clip(-127, 127).astype(np.int8)
        stored |= {name + end: x for end, x in zip(_SCALES, (rows, columns), strict=True)}
    write_tensors(path, stored, version=_VERSION)


def _scale(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 1).astype(jnp.bfloat16)


def read_compact(path: Path) -> dict[str, np.ndarray]:
    """The dequantised tensors, in bfloat16, so that they equal those of an exported copy."""
    try:
        (header := read_header(path)).verify()
    except DamagedError as error:
        raise InputError(f"{path} is damaged ({error}); restore it") from error
    if (version := header.metadata.get("version")) != _VERSION:
        raise InputError(f"{path} has format {version}; upgrade ddtree-jax to read it")
    stored = {name: np.asarray(x) for name, x in header.on_disk().items()}

    def widened(name: str) -> np.ndarray:
        if name + _SCALES[0] not in stored:
            return stored[name]
        rows, columns = (stored[name + end].astype(np.float32) for end in _SCALES)
        return np.asarray((stored[name] * rows * columns).astype(jnp.bfloat16))

    return {name: widened(name) for name in stored if not name.endswith(_SCALES)}
