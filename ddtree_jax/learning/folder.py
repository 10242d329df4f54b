"""The folder in which a learning engine keeps its drafter, and what it needs to go on from it."""

import contextlib
import dataclasses
import os
import weakref
from pathlib import Path
from typing import Any

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.loading import load_drafter, needs_a_kind, save_drafter
from ddtree_jax.errors import InputError
from ddtree_jax.files import storage
from ddtree_jax.settings import conform, from_table
from ddtree_jax.targets.target import Target
from ddtree_jax.text.tokenizer import tokenizer_identity

_VERSION = 1
_PROGRESS = "progress.json"
_CARD = """\
# A drafter for {target}

ddtree-jax trained it on an engine's own traffic. **Its `shapes.npz` holds counts of that text**,
and its weights may have memorised some, so share it only with those who may read the text.
"""

_open_folders: weakref.WeakValueDictionary[Path, "Folder"] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far learning has come, as of the last trial.

    Attributes:
        is_new: Whether the folder's drafter began with random weights.
        serves: Whether it is used. A new one is not until it is faster than the one that was given.
        steps: How many steps the saved weights have taken.
        trials: For each of the latest, the answers and steps so far, the tau of the drafter in use
            and that of the candidate, and whether the candidate was taken.
        seen: As in `Traffic`.
    """

    is_new: bool
    serves: bool
    steps: int = 0
    answers: int = 0
    trials: tuple[Any, ...] = ()
    seen: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        conform(self)


class Folder:
    """Locks the folder while it lives. A later one in the same process takes the folder over.

    So a notebook's cell can be run again, while its last engine still exists.
    """

    def __init__(self, path: str | os.PathLike[str], target: Target) -> None:
        self.path, self._target_name = storage.local_path(path).expanduser(), target.name
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give a folder to learn in")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if earlier := _open_folders.get(self.path.resolve()):
            earlier._release()
        held = contextlib.ExitStack()
        self._release: weakref.finalize[[], Folder] = weakref.finalize(self, held.close)
        held.enter_context(storage.locked(self.path, "--learn"))
        _open_folders[self.path.resolve()] = self
        # The target's weights may change, as they do in reinforcement learning.
        settings = {
            "digest of the target's config": storage.digest(target.config.identity()),
            "digest of the tokenizer": tokenizer_identity(target.tokenizer),
        }
        storage.claim_folder(self.path, "learner", _VERSION, settings)

    @property
    def is_held(self) -> bool:
        return self._release.alive

    def read(self, target: Target, given: Drafter) -> tuple[Drafter, Progress] | None:
        """What an earlier engine has left, if anything. A kind of one's own is that of `given`."""
        if not (folder := self.path / "drafter").exists():
            return None
        path = self.path / _PROGRESS
        try:
            progress = from_table(Progress, storage.read_json(path), str(path))
        except TypeError as error:
            raise InputError(f"{path} is incomplete; restore the file") from error
        kind = type(given) if needs_a_kind(folder) else None
        return load_drafter(folder, target, kind=kind), progress

    def begin(self, drafter: Drafter, progress: Progress) -> None:
        self.write(None, progress)
        with storage.replacing_folder(self.path / "drafter") as scratch:
            save_drafter(drafter, scratch)
            storage.write_atomically(scratch / "README.md", _CARD.format(target=self._target_name))

    def write(self, drafter: Drafter | None, progress: Progress) -> None:
        """Replaces each file by itself, since old and new ones load together in any mixture."""
        if drafter:
            save_drafter(drafter, self.path / "drafter")
        storage.write_json(self.path / _PROGRESS, vars(progress))
