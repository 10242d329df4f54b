"""Finding a model's files, and reading tensors from them. Never pickles, never remote code."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json

SETTINGS_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHT_FILES = ("model*.safetensors",)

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


def locate(name: str | os.PathLike[str], files: Sequence[str]) -> Path:
    """The folder of a model, given as a folder or a hub id. Downloads `files` if need be."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file; give the folder that holds config.json")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"there is no folder {name}; check the path")

    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Passing(tqdm):
        """A bar that leaves nothing on the screen."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

    patterns = {"allow_patterns": list(files), "ignore_patterns": "*/*"}
    try:
        return Path(snapshot_download(name, tqdm_class=Passing, **patterns))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InputError(
            f"{name} is neither a folder nor a model on the hub; check the name, or run "
            "`hf auth login` if it is private"
        ) from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise InputError(
            f"{name} is not a folder, and the hub did not supply it; check the name, your access "
            "and the connection"
        ) from error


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


class Checkpoint:
    """The safetensors files of one folder, read a slice at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors = {name: at for path in self._paths() for name, at in _index(path).items()}
        self.unread = set(self._tensors)

    def _paths(self) -> list[Path]:
        single, index = (self.folder / f"model.safetensors{end}" for end in ("", ".index.json"))
        if single.exists():
            return [single]
        if not index.exists():
            raise InputError(
                f"{self.folder} has no model.safetensors; convert the weights to safetensors, "
                "since pickles are never loaded"
            )
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"{index} has no weight_map; {_AGAIN}")
        return [self.folder / name for name in sorted(set(map(str, shards.values())))]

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
