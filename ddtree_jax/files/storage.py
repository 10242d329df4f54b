"""Atomic writes, locks, digests and versioned folders."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.files.scratch import remove_abandoned, reservation, scratch_beside

# pathlib collapses `gs://` to `gs:/`, so one slash is enough.
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):(/+|$)(?P<rest>.*)")


def check_platform() -> None:
    """Refuses Windows: file locks, `preadv` and the build of the CPU kernels need POSIX."""
    if sys.platform == "win32":
        raise InputError("ddtree-jax does not run on Windows itself; install and run it in WSL")


def cache_folder() -> Path:
    """Where compiled programs and measurements of this machine are kept."""
    if chosen := os.environ.get("DDTREE_CACHE"):
        return local_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ddtree-jax"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns a path to write to. It refuses a URL, whose `gs:` pathlib would take for a folder."""
    if url := _URL.match(os.fspath(path)):
        raise InputError(
            f"cannot write to {url['scheme']}://{url['rest']}, which is not a local path; write to "
            "a local folder and copy that, or mount the bucket"
        )
    return Path(path)


def check_new(path: Path) -> None:
    """Refuses an output file that already has content or cannot be created, before work starts."""
    if local_path(path).exists() and not (path.is_file() and path.stat().st_size == 0):
        raise InputError(f"{path} exists already; delete it, or choose another name")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{path} cannot be written in {nearest}; choose another place")


def unused_name(path: Path) -> Path:
    """The first of `path-1`, `path-2` and so on that does not exist yet."""
    names = (path.with_name(f"{path.name}-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to any `OSError` in the block. The error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: Path, content: bytes | str | Iterable[bytes]) -> None:
    """Writes a file so that readers see either the old content or all of the new."""
    content = content.encode() if isinstance(content, str) else content
    with naming(path), scratch_beside(local_path(path)) as partial:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `path` if the block does not raise."""
    with scratch_beside(local_path(path), is_folder=True) as partial:
        (new := partial / "new").mkdir()
        yield new
        if path.exists():
            path.rename(partial / "old")
        new.rename(path)


@contextlib.contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keeps other commands from writing `path` during the block.

    Check whether `path` exists inside the block, since another command may just have written it.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(reservation(local_path(path)))
        except BlockingIOError as error:
            raise InputError(
                f"another run is writing {path}; wait for it, or choose another name"
            ) from error
        yield


@contextlib.contextmanager
def locked(folder: Path, flag: str = "--output") -> Iterator[None]:
    """Locks a folder for one writer. The lock is released even if the process is killed."""
    import filelock

    local_path(folder).mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"another run is writing to {folder}; wait for it, or choose another {flag}"
            ) from error
        for each in [folder, *folder.glob("[!.]*/")]:
            remove_abandoned(each)
        yield


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); restore the file") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object; restore the file")
    return value


def read_toml(path: str | Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a TOML file, if one is given, and applies the `overrides` that are not None.

    An override's key may name one key of a section, as `loss.gamma` does.
    """
    try:
        table = {} if path is None else tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}); mend it") from error
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        if value is not None and not section:
            table[name] = value
        elif value is not None:
            if not isinstance(inner := table.get(section, {}), Mapping):
                raise InputError(f"{key} cannot be set, since {section} is no section; drop it")
            table[section] = {**inner, name: value}
    return table


def digest(value: Any) -> str:
    """A short hash of a JSON value. Stored files are named by it, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class ListDigest:
    """Computes the `digest` of a list incrementally, one item at a time."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(b"["), ""

    def add(self, item: Any) -> None:
        text = json.dumps(item, sort_keys=True, default=str)
        self._hash.update(f"{self._separator}{text}".encode())
        self._separator = ", "

    def __str__(self) -> str:
        closed = self._hash.copy()
        closed.update(b"]")
        return closed.hexdigest()[:16]


def write_sealed(path: Path, content: bytes) -> None:
    """Writes a cache file with a checksum at its end, for `read_sealed`."""
    write_atomically(path, content + hashlib.sha256(content).digest())


def read_sealed(path: Path) -> bytes | None:
    """The content that `write_sealed` wrote, or None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content, seal = stored[:-32], stored[-32:]
        return content if hashlib.sha256(content).digest() == seal else None
    return None


def remembered(kind: str, inputs: Any, compute: Callable[[], Any]) -> Any:
    """Returns the JSON value of `compute()`, cached on disk under a digest of `inputs`."""
    path = cache_folder() / kind / digest(inputs)
    if (content := read_sealed(path)) is None:
        content = json.dumps(compute()).encode()
        with contextlib.suppress(OSError):  # A read-only cache folder only costs time.
            write_sealed(path, content)
    return json.loads(content)


def read_manifest(folder: Path, kind: str, newest: int) -> tuple[int, dict[str, Any]]:
    """Reads a folder's `{kind}.json`, and returns its format version and its settings."""
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a {kind} folder: it has no {path.name}; check the path")
    manifest = read_json(path)
    if manifest.get("version") not in range(1, newest + 1):
        raise InputError(
            f"{folder} has {kind} format {manifest.get('version')}, and this release reads formats "
            f"up to {newest}; upgrade ddtree-jax"
        )
    if not isinstance(manifest.get("settings"), dict):
        raise InputError(f"{path} has no settings; restore the file")
    return manifest["version"], manifest["settings"]


def write_manifest(folder: Path, kind: str, version: int, settings: Mapping[str, Any]) -> None:
    write_json(folder / f"{kind}.json", {"version": version, "settings": settings})


def claim_folder(
    folder: Path,
    kind: str,
    version: int,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any] = {},
    upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> int:
    """Marks a new folder with its format and settings, or checks that an old one has the same.

    Args:
        defaults: The value that each setting has in a folder that was made before it existed.
        upgrade: Converts the settings of an older format to the current one.

    Returns:
        The folder's format.
    """
    remove_abandoned(local_path(folder))
    if not (folder / f"{kind}.json").exists():
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(
                f"{folder} is not empty and is not a {kind}: it has no {kind}.json; restore that "
                "file, or choose another folder"
            )
        write_manifest(folder, kind, version, settings)
        return version
    found, stored = read_manifest(folder, kind, version)
    stored = {**defaults, **(stored if found == version else upgrade(stored))}
    stored, wanted = json.loads(json.dumps([stored, settings]))
    for key, value in wanted.items():
        if stored.get(key) != value:
            raise InputError(
                f"the {kind} in {folder} was made with {key} = {stored.get(key)!r}, not {value!r}; "
                "restore that setting or choose another folder"
            )
    return found
