"""The one way to the Hugging Face hub: a model's files by name, and a data set's rows."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.progress import log

Name = str | os.PathLike[str]
"""A folder, or the id of a model on the hub."""

CONFIG_FILE = "config.json"


class ModelFiles:
    """A folder of the user's. `open_model` gives this or a revision on the hub."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def fetch(self, *names: str, usual: bool = False) -> list[Path]:
        """Puts into `folder` those of these files that the model has, and returns them.

        Args:
            usual: Whether most models have them. A copy that lacks one is then refused, unless
                the hub has said that there is none.
        """
        return [self.folder / name for name in names if (self.folder / name).exists()]


class _Revision(ModelFiles):
    """One commit of a repository, in the hub client's cache. The repository is never listed."""

    def __init__(self, repository: str, folder: Path, reachable: bool) -> None:
        super().__init__(folder)
        self._repository, self._reachable = repository, reachable
        self._had_weights = any(folder.glob("*.safetensors"))

    def fetch(self, *names: str, usual: bool = False) -> list[Path]:
        for name in names:
            if self._reachable and not self._is_settled(name):
                self._download(name)
            if usual and not self._is_settled(name):
                raise InputError(
                    f"the cached copy of {self._repository} lacks {name}, and the hub did not "
                    "supply it; check the connection, and run the command again"
                )
        return super().fetch(*names)

    def _absence(self, name: str) -> Path:
        """Where the client's cache notes that a commit has no such file."""
        return self.folder.parents[1] / ".no_exist" / self.folder.name / name

    def _is_settled(self, name: str) -> bool:
        return (self.folder / name).exists() or self._absence(name).exists()

    def _download(self, name: str) -> None:
        try:
            _download(self._repository, name, self.folder.name)
        except InputError as error:
            if _status(error) != 404:
                if not self._had_weights:
                    raise
                log.info("The hub failed; using the cached copy of %s", self._repository)
                self._reachable = False
                return
            # The client notes it only if the reply names the commit, which a mirror's may not.
            with contextlib.suppress(OSError):
                self._absence(name).parent.mkdir(parents=True, exist_ok=True)
                self._absence(name).touch()


def open_model(name: Name) -> ModelFiles:
    """A folder, or the newest revision of a hub id; the cached one if the hub fails."""
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(path)
    if path.exists():
        raise InputError(f"{name} is a file; give the folder that holds {CONFIG_FILE}")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"there is no folder {name}; check the path")

    import huggingface_hub as hub
    from huggingface_hub import errors

    with contextlib.suppress(errors.HFValidationError):
        if isinstance(cached := hub.try_to_load_from_cache(name, CONFIG_FILE), str):
            folder, newest = Path(cached).parent, _newest_commit(name)
            if newest is None:
                log.info("The hub did not answer; using the cached copy of %s", name)
            if newest in (None, folder.name):
                return _Revision(name, folder, reachable=newest is not None)
    return _Revision(name, _download(name, CONFIG_FILE).parent, reachable=True)


def _newest_commit(repository: str) -> str | None:
    """Asks once. A download would try again for half a minute, for each file."""
    import huggingface_hub as hub

    try:
        url = hub.hf_hub_url(repository, CONFIG_FILE)
        commit: str | None = hub.get_hf_file_metadata(url).commit_hash
    except Exception:  # The client's errors and the network's have no common base.
        return None
    return commit


def _download(repository: str, name: str, commit: str | None = None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    class Passing(utils.tqdm):
        """A bar that leaves nothing on the screen."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

    try:
        return Path(hub.hf_hub_download(repository, name, revision=commit, tqdm_class=Passing))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InputError(
            f"{repository} is neither a folder nor a model on the hub; check the name, or run "
            "`hf auth login` if it is private"
        ) from error
    except Exception as error:
        raise InputError(
            f"{repository} is not a folder, and the hub did not supply its {name} "
            f"({_cause(error)}); check the name, your access, the connection and the disk"
        ) from error


def _status(error: BaseException | None) -> int | None:
    """Of the reply that led to an error."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return error and error.response.status_code  # type: ignore[attr-defined, return-value]


def _cause(error: BaseException) -> str:
    status = _status(error)
    return f"status {status}" if status else " ".join(str(error.__cause__ or error).split())[:200]


def load_data_set(
    name: str, split: str, configuration: str | None = None, files: Sequence[str] = ()
) -> Any:
    """Through the `datasets` extra. With `files`, those are read in place of the hub's own."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"{name} needs datasets; pip install 'ddtree-jax[datasets]'") from error
    try:
        if not files:
            return datasets.load_dataset(name, configuration, split=split)
        kind = "parquet" if files[0].endswith(".parquet") else "json"
        return datasets.load_dataset(kind, data_files={split: list(files)}, split=split)
    except Exception as error:  # It has no common type for a bad name, split, file or connection.
        raise InputError(
            f"cannot load {name} ({_cause(error)}); check its name and split, and the "
            "connection, or give a local copy"
        ) from error
