"""Loads a drafter from a hub id or a folder, and saves one to a folder."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ddtree_jax.drafters.compact import COMPACT_FILE, is_compact, read_compact
from ddtree_jax.drafters.config import OUR_KEY, DrafterConfig, Metadata
from ddtree_jax.drafters.kinds import KINDS, Kind, config_json, declare, parse_config
from ddtree_jax.drafters.protocol import Drafter
from ddtree_jax.drafters.stepwise.language_model import LanguageModel
from ddtree_jax.drafters.stepwise.lookup import Lookup
from ddtree_jax.drafters.stepwise.mtp import Mtp
from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import CONFIG_FILE, Name, open_model, split_revision
from ddtree_jax.files.storage import local_path, read_json, write_atomically, write_json
from ddtree_jax.files.tensors import DamagedError, checksum_of, read_header, write_tensors
from ddtree_jax.layers import skeleton
from ddtree_jax.layers.checkpoint import WEIGHTS_FILE, Checkpoint, InMemory
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.progress import log
from ddtree_jax.targets.loading import DEFAULT_TARGET
from ddtree_jax.targets.target import Target

BUNDLED_DRAFTER = Path(__file__).parent / "bundled"
SHAPES_FILE = "shapes.npz"  # not safetensors, which SGLang and vLLM would take for weights

_BY_NAME: dict[Name, Callable[[Target], Drafter]] = {kind.kind: kind.of for kind in (Lookup, Mtp)}


def find_drafter(name: Name | None, target_name: str) -> Name:
    if name not in (None, "bundled"):
        return name
    if name or split_revision(target_name)[0].lower() == DEFAULT_TARGET.lower():
        return BUNDLED_DRAFTER
    return Lookup.kind


def _raw_config(name: Name) -> dict[str, Any]:
    return read_json(open_model(find_drafter(name, "")).folder / CONFIG_FILE)


def read_config(name: Name, kind: Kind | None) -> tuple[type[Drafter], DrafterConfig, Metadata]:
    """The kind, the config and the metadata of a drafter that has a checkpoint of its own."""
    if name in _BY_NAME:
        raise InputError(
            f"{name} has no checkpoint of its own, so it cannot be trained or exported"
        )
    return parse_config(_raw_config(name), kind)


def check_drafter(name: Name, kind: Kind | None) -> None:
    """Refuses a drafter whose config is unusable, before any weights are downloaded."""
    if name in _BY_NAME:
        return
    if not _is_language_model(raw := _raw_config(name), kind):
        parse_config(raw, kind)


def needs_a_kind(name: Name) -> bool:
    """Whether the drafter's config.json names a kind that is not built in."""
    if name in _BY_NAME:
        return False
    ours = _raw_config(name).get(OUR_KEY)
    return isinstance(ours, Mapping) and ours.get("kind") not in (None, *KINDS)


def _is_language_model(raw: Mapping[str, Any], kind: Kind | None) -> bool:
    is_claimed = kind or OUR_KEY in raw or any(each.recognises(raw) for each in KINDS.values())
    return not is_claimed and LanguageModel.recognises(raw)


def load_drafter(name: Name | None, target: Target, *, kind: Kind | None = None) -> Drafter:
    """Loads a drafter onto its target's devices, in its target's dtype.

    Args:
        name: A hub id or a folder, of a drafter or of a small language model; `lookup`; `mtp`;
            or `bundled`. None is `bundled` for the default target, and `lookup` for any other.
        target: The model that it drafts for.
        kind: The drafter's class, or `FILE.py:NAME`, if its kind is not built in.
    """
    asked, name = name, find_drafter(name, target.name)
    if asked is None and name == Lookup.kind:
        log.info("No drafter is bundled for %s, so drafts come from the text so far", target.name)
    if name in _BY_NAME:
        if kind is not None:
            raise InputError(f"{name} is built in, and takes no kind; name your drafter's folder")
        return _BY_NAME[name](target)
    files = open_model(name)
    raw = read_json(files.folder / CONFIG_FILE)
    shapes = next((path.read_bytes() for path in files.fetch(SHAPES_FILE)), None)
    if _is_language_model(raw, kind):
        model = LanguageModel.of(target, name)
        return model.replace(metadata=Metadata(True, shapes=shapes, folder=files.folder))
    found, config, metadata = parse_config(raw, kind)
    config = config.completed(target)
    config.check_target(target)
    metadata = dataclasses.replace(metadata, shapes=shapes, folder=files.folder)
    checkpoint = (
        InMemory(read_compact(files.folder / COMPACT_FILE), files.folder)
        if is_compact(files.folder)
        else Checkpoint(files)
    )
    declared = declare(found, config, metadata, Scope(target.mesh, checkpoint))
    drafter = skeleton.load(declared, checkpoint, target.mesh, target.dtype)
    if (ids := drafter.head(target).vocabulary) is not None and not (
        0 <= np.min(ids) <= np.max(ids) < config.vocab_size
    ):
        raise InputError(
            f"the draft vocabulary of {name} points outside the vocabulary; export it again"
        )
    return drafter


def weights_checksum(folder: Path) -> str | None:
    """The checksum of the weights in a folder, or None if they are missing or damaged."""
    try:
        header = read_header(folder / WEIGHTS_FILE)
    except DamagedError:
        return None
    found = header.computed_checksum()
    return found if header.checksum in (None, found) else None


def check_replaceable(folder: Path, shapes: bytes | None = None) -> None:
    """Refuses a folder in which a drafter would replace or hide files that ddtree-jax did not save.

    Args:
        shapes: The shapes.npz that will be written, which an interrupted save may have left.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; save the drafter in a new folder")
    if foreign := _foreign_file(folder, shapes):
        raise InputError(
            f"{foreign} is not part of a drafter that ddtree-jax saved, and would be lost; move "
            "it away, or save the drafter in a new folder"
        )


def _foreign_file(folder: Path, shapes: bytes | None) -> Path | None:
    """A model file in the folder that ddtree-jax did not save, if there is one.

    Our config.json has our key, and our weights have a checksum. If one of the two files is
    damaged, the other is enough to recognise the folder.
    """
    config, weights, fitted = (folder / name for name in (CONFIG_FILE, WEIGHTS_FILE, SHAPES_FILE))
    raw = header = None
    with contextlib.suppress(InputError):
        raw = read_json(config)
    with contextlib.suppress(DamagedError):
        header = read_header(weights)
    if raw is not None:
        if not isinstance(ours := raw.get(OUR_KEY), Mapping) or "version" not in ours:
            return config
        # The first release wrote neither a kind nor a checksum.
        return weights if header and not header.checksum and "kind" in ours else None
    if header and header.checksum:
        return None
    found = [config, *folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if fitted.exists() and fitted.read_bytes() != shapes:
        found.append(fitted)
    return next((path for path in found if path.exists()), None)


def save_drafter(drafter: Drafter, folder: Name) -> None:
    """Writes config.json, bfloat16 weights and any fitted shapes, in the format of its kind.

    It replaces a drafter that ddtree-jax saved in the folder, and refuses to replace anything else.
    """
    folder = local_path(folder).expanduser()
    check_replaceable(folder, drafter.metadata.shapes)

    def stored(values: np.ndarray) -> np.ndarray:
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        return values.astype(jnp.bfloat16) if is_float else values

    tensors = {name: stored(np.asarray(values)) for name, values in drafter.tensors().items()}
    weights, shapes = folder / WEIGHTS_FILE, folder / SHAPES_FILE
    if drafter.metadata.shapes is not None:
        write_atomically(shapes, drafter.metadata.shapes)
    elif shapes.exists() and weights.exists() and weights_checksum(folder) != checksum_of(tensors):
        log.warning("removing %s, which was fitted to the weights that these replace", shapes)
        shapes.unlink()
    write_tensors(weights, tensors, format="pt")
    write_json(folder / CONFIG_FILE, config_json(drafter) | {"dtype": "bfloat16"})
