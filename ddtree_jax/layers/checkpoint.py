"""Reads tensors from a model's safetensors files. Pickles and remote code are never loaded."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import ModelFiles
from ddtree_jax.files.storage import read_json
from ddtree_jax.files.tensors import DTYPES, DamagedError, Place, read_header

WEIGHTS_FILE = "model.safetensors"

_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# The user runs this. Each tensor is copied, since safetensors refuses views and shared memory.
_CONVERSION = (
    "import pathlib, sys, torch, safetensors.torch as st; d = pathlib.Path(sys.argv[1]); "
    'st.save_file({k: v.contiguous().clone() for f in d.glob("pytorch_model*.bin") '
    'for k, v in torch.load(f, "cpu", weights_only=True).items()}, d / "model.safetensors")'
)
_AGAIN = "download or export the checkpoint again"
_WEIGHT_TYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8", "I32", "I64")


def _index(path: Path) -> dict[str, tuple[Path, Place]]:
    try:
        header = read_header(path)
        header.verify()
    except DamagedError as error:
        raise InputError(f"{path} is missing or damaged ({error}); {_AGAIN}") from error
    return {name: (path, place) for name, place in header.places.items()}


def _weight_files(files: ModelFiles) -> list[Path]:
    if single := files.fetch(WEIGHTS_FILE):
        return single
    if not files.fetch(_INDEX_FILE):
        files.fetch(WEIGHTS_FILE, usual=True)
        if any(map(files.has, _PICKLES)):
            folder, commands = files.editable_copy()
            commands.append(shlex.join(["python", "-c", _CONVERSION, folder]))
            raise InputError(
                f"the weights are only in {_PICKLES[0]}, and pickles are never loaded; use the "
                f"folder {folder} after you convert them, with torch, numpy and safetensors "
                f"installed: {' && '.join(commands)}"
            )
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

    _cure = _AGAIN

    def __init__(self, files: ModelFiles) -> None:
        self.folder, paths = files.folder, _weight_files(files)
        self._tensors = {name: at for path in paths for name, at in _index(path).items()}
        self.unread = set(self._tensors)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name][1].shape if name in self._tensors else None

    def is_bfloat16(self, name: str) -> bool:
        return name in self._tensors and self._tensors[name][1].dtype == "BF16"

    def skip(self, prefixes: tuple[str, ...] = (), suffixes: tuple[str, ...] = ()) -> None:
        """Marks tensors that are meant to stay unread, so that loading does not refuse them."""
        self.unread -= {n for n in self.unread if n.startswith(prefixes) or n.endswith(suffixes)}

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        """Reads the slice `index` of a tensor, whose full shape must be `shape`."""
        if name not in self._tensors:
            raise InputError(f"{self.folder} lacks the tensor {name}; {self._cure}")
        stored = self._tensors[name][1]
        if stored.shape != shape:
            raise InputError(
                f"{name} in {self.folder} has shape {stored.shape}, and config.json implies "
                f"{shape}; use the config that came with these weights"
            )
        if stored.dtype not in _WEIGHT_TYPES:
            raise InputError(f"{name} in {self.folder} is {stored.dtype}; use bfloat16 weights")
        self.unread.discard(name)
        return np.array(self._whole(name)[index], order="C")

    def _whole(self, name: str) -> np.ndarray:
        path, stored = self._tensors[name]
        whole = np.memmap(path, DTYPES[stored.dtype], "r", stored.offset, stored.shape or (1,))
        return whole.reshape(stored.shape)


class InMemory(Checkpoint):
    """A checkpoint of arrays by name, of NumPy or JAX, which stand for the files in `folder`."""

    _cure = "give every tensor of the checkpoint, under its name there"

    def __init__(self, arrays: Mapping[str, Any], folder: Path) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError("tensors must be a dict of arrays, by their names in the checkpoint")
        codes = {np.dtype(dtype): code for code, dtype in DTYPES.items()}
        self.folder, self._arrays, self._tensors = folder, arrays, {}
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray | jax.Array):
                kind = type(array).__name__
                raise InputError(f"the tensor {name} is a {kind}; use an array of NumPy or JAX")
            code = codes.get(array.dtype, str(array.dtype))
            self._tensors[name] = folder, Place(0, code, array.shape)
        self.unread = set(self._tensors)

    def _whole(self, name: str) -> np.ndarray:
        return np.asarray(self._arrays[name])
