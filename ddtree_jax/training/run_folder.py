"""A run on disk: its recipe, checkpoints, metrics and best drafter."""

import contextlib
import importlib.util
import inspect
import json
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from ddtree_jax import plots
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.kinds import Kind, config_json, declare, parse_config
from ddtree_jax.files import storage
from ddtree_jax.files.code import source_digest
from ddtree_jax.files.storage import (
    claim_folder,
    read_json,
    read_manifest,
    write_atomically,
    write_json,
    write_manifest,
)
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.training.corpus import identity
from ddtree_jax.training.format_1 import upgraded
from ddtree_jax.training.losses import Loss
from ddtree_jax.training.recipe import Recipe, flat_defaults, flatten

RUN_VERSION = 2

_DIGEST, _DRAFTER_CONFIG = "digest of the ", "drafter-config.json"


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Held by the first process of a run."""
    return storage.locked(folder) if jax.process_index() == 0 else contextlib.nullcontext()


def claim_run(
    folder: Path, recipe: Recipe, target: Target, prompts: tuple[str, str], kind: type, loss: Loss
) -> dict[str, Any]:
    """Returns its settings: the recipe, and digests of what that only names.

    `prompts` are the digests of its rows: today's, and format 1's.
    """
    inputs = identity(target) | {"prompts": prompts[0]}
    code = {
        f"{_DIGEST}{name}'s code": source_digest(own, whole_file=False)
        for name, own in (
            ("drafter", kind),
            ("loss", loss if inspect.isroutine(loss) else type(loss)),
        )
    }
    settings = flatten(recipe) | {_DIGEST + name: value for name, value in inputs.items()} | code

    def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
        """Format 1 did not say which loss a program gave."""
        if stored.get(key := f"{_DIGEST}prompts") == prompts[1]:
            stored = stored | {key: prompts[0]}
        return upgraded(stored, f"{_DIGEST}target", target, inputs["target"]) | code

    claim_folder(folder, "run", RUN_VERSION, settings, flat_defaults(recipe), upgrade)
    return settings


def describe_run(folder: Path, settings: dict[str, Any], skeleton: Drafter) -> None:
    """In today's format, which its next checkpoint will have."""
    if jax.process_index() == 0:
        write_manifest(folder, "run", RUN_VERSION, settings)
        write_json(folder / _DRAFTER_CONFIG, config_json(skeleton))


def stored_recipe(folder: Path) -> dict[str, Any]:
    """As `flatten` gave it."""
    _, settings = read_manifest(folder, "run", RUN_VERSION)
    return {key: value for key, value in settings.items() if not key.startswith(_DIGEST)}


def stored_skeleton(folder: Path, kind: Kind | None, mesh: Mesh) -> Drafter:
    return declare(*parse_config(read_json(folder / _DRAFTER_CONFIG), kind), Scope(mesh))


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Of the lines that are whole."""
    path, records = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def rewind_metrics(folder: Path, step: int) -> None:
    """Forgets the steps after a checkpoint, which will be taken again."""
    kept = [record for record in read_metrics(folder) if record["step"] <= step]
    if len(kept) < step:
        path = folder / "metrics.jsonl"
        log.warning("%s has lost the lines of %d of %d steps", path, step - len(kept), step)
    if jax.process_index() == 0:
        write_atomically(folder / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in kept))


def append_metrics(folder: Path, record: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")


def plot_metrics(folder: Path) -> None:
    """Does nothing without the `plots` extra."""
    if jax.process_index() == 0 and importlib.util.find_spec("matplotlib"):
        plots.save(plots.training_curves(read_metrics(folder)), folder / "metrics.png")
