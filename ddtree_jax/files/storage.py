"""Files and folders that a crash cannot leave half written."""

import contextlib
import hashlib
import json
import os
import shutil
import tomllib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError


def cache_folder() -> Path:
    """Where compiled programs and measurements of this machine are kept."""
    if chosen := os.environ.get("DDTREE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ddtree-jax"


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Readers see the old file or the whole new one."""
    scratch = _scratch_beside(path)
    try:
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block ends well."""
    scratch, old = _scratch_beside(path), _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        if path.exists():
            path.rename(old)
        scratch.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
    """A file's table, if there is a file, under the `overrides` that are not None."""
    try:
        table = {} if path is None else tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}); mend it") from error
    return table | {key: value for key, value in overrides.items() if value is not None}


def digest(value: Any) -> str:
    """A short name for a JSON value. Stored files are named by it, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_manifest(folder: Path, kind: str, version: int) -> dict[str, Any]:
    """The settings that a folder of this kind was made with."""
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a {kind} folder: it has no {path.name}; check the path")
    manifest = read_json(path)
    if manifest.get("version") != version:
        raise InputError(
            f"{folder} has {kind} format {manifest.get('version')}, and this release reads format "
            f"{version}; upgrade ddtree-jax"
        )
    return dict(manifest["settings"])


def claim_folder(folder: Path, kind: str, version: int, settings: Mapping[str, Any]) -> None:
    """Marks a new folder with its format and settings, or checks that an old one has the same."""
    path = folder / f"{kind}.json"
    if not path.exists():
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} is not empty and is not a {kind}; choose another folder")
        write_json(path, {"version": version, "settings": settings})
        return
    stored, wanted = read_manifest(folder, kind, version), json.loads(json.dumps(settings))
    for key, value in wanted.items():
        if stored.get(key) != value:
            raise InputError(
                f"the {kind} in {folder} was made with {key} = {stored.get(key)!r}, not {value!r}; "
                "restore that setting or choose another folder"
            )
