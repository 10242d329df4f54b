"""All access to the Hugging Face hub: a model's files by name, and a data set's rows."""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.progress import log

Name = str | os.PathLike[str]
"""A folder, or the id of a model on the hub, which may end in `@REVISION`."""

CONFIG_FILE = "config.json"

_PINNED_ID = re.compile(r"(\w[^/@]*(?:/[^/@]+)?)@(.*)")
_REVISION = re.compile(r"[^\s/.][^\s/]*(/[^\s/.][^\s/]*)*")


class ModelFiles:
    """A model's files in a local folder. `open_model` returns a subclass for a hub model."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def fetch(self, *names: str, usual: bool = False) -> list[Path]:
        """Returns the paths of those named files that the model has, downloading any it must.

        Args:
            usual: Whether most models have these files. A cached copy that lacks one is then
                refused, unless the hub has confirmed that the file does not exist.
        """
        return [self.folder / name for name in names if (self.folder / name).exists()]

    def has(self, name: str) -> bool:
        """Whether the model is known to have this file. Nothing is downloaded."""
        return (self.folder / name).exists()

    def editable_copy(self) -> tuple[str, list[str]]:
        """A folder in which the user may add files to the model, and the commands that make it."""
        return str(self.folder), []


class _Revision(ModelFiles):
    """One commit of a hub repository, in the hub client's cache. Files download on demand."""

    def __init__(self, repository: str, folder: Path, reachable: bool) -> None:
        super().__init__(folder)
        self._repository, self._reachable = repository, reachable
        self._had_weights = any(folder.glob("*.safetensors"))
        self._listing = _cached_listing(repository, folder)

    def fetch(self, *names: str, usual: bool = False) -> list[Path]:
        for name in names:
            if self._reachable and not self._is_cached_or_missing(name):
                self._download(name)
            if usual and not self._is_cached_or_missing(name):
                raise InputError(
                    f"the cached copy of {self._repository} lacks {name}, and the hub did not "
                    "supply it; check the connection, and run the command again"
                )
        return super().fetch(*names)

    def has(self, name: str) -> bool:
        if self._is_cached_or_missing(name):
            return super().has(name)
        if self._listing is not None:
            return True
        return self._reachable and _commit_of(self._repository, name, self.folder.name) is not None

    def editable_copy(self) -> tuple[str, list[str]]:
        folder = self._repository.replace("/", "--")
        options = ["--revision", self.folder.name, "--local-dir", folder]
        return folder, [shlex.join(["hf", "download", self._repository, *options])]

    def _missing_marker(self, name: str) -> Path:
        """The marker file by which the client's cache records that a commit lacks a file."""
        return self.folder.parents[1] / ".no_exist" / self.folder.name / name

    def _is_cached_or_missing(self, name: str) -> bool:
        """Whether the file is in the cache, or the commit is known to have none."""
        if (self.folder / name).exists() or self._missing_marker(name).exists():
            return True
        if self._listing is not None:
            return name not in self._listing
        # Older clients keep no listing. Only a whole download brings .gitattributes.
        return not self._reachable and (self.folder / ".gitattributes").exists()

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
            # The client writes the marker only if the response names the commit, which a mirror's
            # may not.
            with contextlib.suppress(OSError):
                self._missing_marker(name).parent.mkdir(parents=True, exist_ok=True)
                self._missing_marker(name).touch()


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `ID@REVISION`. Any other name, such as a folder's, comes back with None."""
    match = _PINNED_ID.fullmatch(name)
    if match is None or Path(name).exists():
        return name, None
    return match[1], match[2]


def open_model(name: Name) -> ModelFiles:
    """Opens a local folder, or a hub model at its named or latest revision.

    If the hub cannot be reached, it opens the cached copy.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(path)
    if path.exists():
        raise InputError(f"{name} is a file; give the folder that holds {CONFIG_FILE}")
    repository, revision = split_revision(name) if isinstance(name, str) else (None, None)
    if repository is None or repository.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise InputError(f"there is no folder {name}; check the path")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise InputError(f"{name} names no revision; put a branch, a tag or a commit after the @")

    import huggingface_hub as hub
    from huggingface_hub import errors

    with contextlib.suppress(errors.HFValidationError):
        cached = hub.try_to_load_from_cache(repository, CONFIG_FILE, revision=revision)
        if isinstance(cached, str):
            folder, newest = Path(cached).parent, _commit_of(repository, CONFIG_FILE, revision)
            if newest is None:
                log.info("The hub did not answer; using the cached copy of %s", name)
            if newest in (None, folder.name):
                return _Revision(repository, folder, reachable=newest is not None)
    folder = _download(repository, CONFIG_FILE, revision).parent
    return _Revision(repository, folder, reachable=True)


def _cached_listing(repository: str, folder: Path) -> set[str] | None:
    """The names of all files of the commit in `folder`, if `hf download` has fetched it."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return {file.path for file in hub.get_cached_repo_tree(repository, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _commit_of(repository: str, name: str, revision: str | None) -> str | None:
    """The commit that a revision resolves to, or None if the hub does not serve this file of it.

    It makes one attempt, whereas a download would retry for half a minute for each file.
    """
    import huggingface_hub as hub

    try:
        url = hub.hf_hub_url(repository, name, revision=revision)
        commit: str | None = hub.get_hf_file_metadata(url).commit_hash
    except Exception:  # The client's errors and the network's have no common base.
        return None
    return commit


def _download(repository: str, name: str, revision: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    class TransientBar(utils.tqdm):
        """A bar that leaves nothing on the screen."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

    try:
        return Path(
            hub.hf_hub_download(repository, name, revision=revision, tqdm_class=TransientBar)
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repository} has no revision {revision}; use one of its branches, tags or commits"
        ) from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InputError(
            f"{repository} is neither a folder nor a model on the hub; check the name, or run "
            "`hf auth login` if it is private"
        ) from error
    except Exception as error:
        model = repository if name != CONFIG_FILE or not revision else f"{repository}@{revision}"
        raise InputError(
            f"{model} is not a folder, and the hub did not supply its {name} "
            f"({_cause(error)}); check the name, your access, the connection and the disk"
        ) from error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of the response that caused an error, if there was one."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return error and error.response.status_code  # type: ignore[attr-defined, return-value]


def _cause(error: BaseException) -> str:
    status = _status(error)
    return f"status {status}" if status else " ".join(str(error.__cause__ or error).split())[:200]


def load_data_set(
    name: str, split: str, configuration: str | None = None, files: Sequence[str] = ()
) -> Any:
    """Loads a data set with the `datasets` extra: by its name, or from its JSON `files`."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"{name} needs datasets; pip install 'ddtree-jax[datasets]'") from error
    try:
        if not files:
            return datasets.load_dataset(name, configuration, split=split)
        return datasets.load_dataset("json", data_files={split: list(files)}, split=split)
    except Exception as error:  # It has no common type for a bad name, split, file or connection.
        raise InputError(
            f"cannot load {name} ({_cause(error)}); check its name and split, and the "
            "connection, or give a local copy"
        ) from error
