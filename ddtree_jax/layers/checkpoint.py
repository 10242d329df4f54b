"""Reading tensors from a model's files. Never pickles, never remote code."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import ModelFiles
from ddtree_jax.files.storage import read_json

WEIGHTS_FILE = "model.safetensors"

_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_AGAIN = "download or export the checkpoint again"
_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}


class _Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def _index(path: Path) -> dict[str, _Stored]:
    """safetensors checks the file, but its NumPy reader lacks FP8, so only the header is used."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}); {_AGAIN}") from error
    return {
        name: _Stored(path, 8 + size + at["data_offsets"][0], at["dtype"], tuple(at["shape"]))
        for name, at in header.items()
        if name != "__metadata__"
    }


def _weight_files(files: ModelFiles) -> list[Path]:
    if single := files.fetch(WEIGHTS_FILE):
        return single
    if not files.fetch(_INDEX_FILE):
        files.fetch(WEIGHTS_FILE, usual=True)
        raise InputError(
            f"{files.folder} has no {WEIGHTS_FILE}; convert the weights to safetensors, since "
            "pickles are never loaded"
        )
    shards = read_json(files.folder / _INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{files.folder / _INDEX_FILE} has no weight_map; {_AGAIN}")
    names = sorted(set(map(str, shards.values())))
    files.fetch(*names, usual=True)
    return [files.folder / name for name in names]


class Checkpoint:
    """The safetensors files of one model, read a slice at a time."""

    def __init__(self, files: ModelFiles) -> None:
        self.folder, paths = files.folder, _weight_files(files)
        self._tensors = {name: at for path in paths for name, at in _index(path).items()}
        self.unread = set(self._tensors)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def is_bfloat16(self, name: str) -> bool:
        return name in self._tensors and self._tensors[name].dtype == "BF16"

    def skip(self, prefixes: tuple[str, ...] = (), suffixes: tuple[str, ...] = ()) -> None:
        """Marks tensors that are rightly left unread."""
        self.unread -= {n for n in self.unread if n.startswith(prefixes) or n.endswith(suffixes)}

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        """A part of a tensor, whose whole must have `shape`."""
        if name not in self._tensors:
            raise InputError(f"{self.folder} lacks the tensor {name}; {_AGAIN}")
        stored = self._tensors[name]
        if stored.shape != shape:
            raise InputError(
                f"{name} in {self.folder} has shape {stored.shape}, and config.json implies "
                f"{shape}; use the config that came with these weights"
            )
        if stored.dtype not in _DTYPES:
            raise InputError(f"{name} in {self.folder} is {stored.dtype}; use bfloat16 weights")
        self.unread.discard(name)
        whole = np.memmap(stored.path, _DTYPES[stored.dtype], "r", stored.offset, shape or (1,))
        return np.array(whole.reshape(shape)[index])
