"""Finding a model's files, and reading tensors from them. Never pickles, never remote code."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json

SETTINGS_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHT_FILES = ("model*.safetensors",)

_AGAIN = "download or export the checkpoint again"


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

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns="*/*"))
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


class Checkpoint:
    """The safetensors files of one folder, read a slice at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unread: set[str] = set()
        self._files: dict[str, Any] = {}
        for path in self._paths():
            try:
                file = safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}); {_AGAIN}") from error
            self._files.update(dict.fromkeys(file.keys(), file))
        self.unread.update(self._files)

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
        return [self.folder / str(name) for name in sorted(set(shards.values()))]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        """A part of a tensor, whose whole must have `shape`."""
        if name not in self:
            raise InputError(f"{self.folder} lacks the tensor {name}; {_AGAIN}")
        tensor = self._files[name].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise InputError(
                f"{name} in {self.folder} has shape {tuple(tensor.get_shape())}, and config.json "
                f"implies {shape}; use the config that came with these weights"
            )
        self.unread.discard(name)
        return np.asarray(tensor[index])
