"""The files of a run's folder: its manifest, its drafter's config and its metrics."""

import contextlib
import dataclasses
import importlib.util
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from ddtree_jax import plots
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.fitted_file import fitted_of, write_fitted
from ddtree_jax.drafters.kinds import Kind, config_json, declare, parse_config
from ddtree_jax.drafters.loading import SHAPES_FILE
from ddtree_jax.errors import InputError
from ddtree_jax.files.code import source_digest
from ddtree_jax.files.fingerprint import fingerprint
from ddtree_jax.files.storage import (
    claim_folder,
    naming,
    read_json,
    read_manifest,
    write_atomically,
    write_json,
    write_manifest,
)
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target, routing_of
from ddtree_jax.training import migrations
from ddtree_jax.training.data.corpus import identity
from ddtree_jax.training.migrations import RUN_VERSION
from ddtree_jax.training.recipe import Recipe, flat_defaults, flatten
from ddtree_jax.training.scoring.losses import Loss

_DIGEST, _DRAFTER_CONFIG = "digest of the ", "drafter-config.json"
_START = "start"


def claim_run(
    folder: Path, recipe: Recipe, target: Target, tokens: str, kind: type, loss: Loss | None
) -> dict[str, Any]:
    """Marks a new folder as this run's, or checks that an existing one is. Returns its settings.

    Those are the recipe, and digests of the target, prompts and code that the recipe only names.

    Args:
        tokens: A digest of the prompts' tokens.
        loss: The user's own loss; None if the recipe's keys describe the loss fully.
    """
    made_by = identity(target)
    own_loss = loss if inspect.isroutine(loss) else loss and type(loss)
    sources = {
        f"{_DIGEST}drafter's code": source_digest(kind, whole_file=False),
        f"{_DIGEST}loss's code": own_loss and source_digest(own_loss, whole_file=False),
    }
    # A run that was stored without these keys takes today's values as their defaults.
    added_later = {
        f"{_DIGEST}code and values that the drafter uses": fingerprint(kind),
        f"{_DIGEST}code and values that the loss uses": loss and fingerprint(loss),
        f"{_DIGEST}prompts' tokens": tokens,
        **{_DIGEST + name: x for name, x in routing_of(target).items()},
    }
    settings = (
        flatten(recipe) | {_DIGEST + name: x for name, x in made_by.items()} | sources | added_later
    )

    def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
        # Format 1 did not store digests of the user's code, so it takes today's.
        return migrations.upgrade_target_digest(stored, f"{_DIGEST}target", target) | sources

    claim_folder(folder, "run", RUN_VERSION, settings, flat_defaults(recipe) | added_later, upgrade)
    return settings


def describe_run(folder: Path, settings: dict[str, Any], skeleton: Drafter) -> None:
    """Writes the manifest and the drafter's config in today's format, as the next checkpoint is."""
    if jax.process_index() == 0:
        write_manifest(folder, "run", RUN_VERSION, settings)
        write_json(folder / _DRAFTER_CONFIG, config_json(skeleton))


def stored_recipe(folder: Path) -> dict[str, Any]:
    """The recipe that a run was made with, as `flatten` gave it."""
    _, settings = read_manifest(folder, "run", RUN_VERSION)
    return {key: value for key, value in settings.items() if not key.startswith(_DIGEST)}


def stored_skeleton(folder: Path, kind: Kind | None, mesh: Mesh) -> Drafter:
    return declare(*parse_config(read_json(folder / _DRAFTER_CONFIG), kind), Scope(mesh))


def shapes_in(folder: Path) -> bytes | None:
    return path.read_bytes() if (path := folder / SHAPES_FILE).exists() else None


def keep_first_shapes(folder: Path, start: Drafter | None) -> None:
    """Copies the shapes of the drafter that the run starts from, which may change or go."""
    if start is not None and start.metadata.shapes is not None and jax.process_index() == 0:
        write_fitted(folder / _START / SHAPES_FILE, fitted_of(start), by_training=True)


def first_shapes(folder: Path) -> bytes | None:
    return shapes_in(folder / _START)


def with_first_shapes(folder: Path, drafter: Drafter) -> Drafter:
    shapes = first_shapes(folder)
    return drafter.replace(metadata=dataclasses.replace(drafter.metadata, shapes=shapes))


def begun_feature_layers(folder: Path, recipe: Recipe) -> tuple[int, ...]:
    """The feature layers of a run's built-in drafter or stored features; empty for a new run.

    The recipe cannot tell, since its default and its order meant other layers in other releases.
    """
    with contextlib.suppress(InputError):
        return parse_config(read_json(folder / _DRAFTER_CONFIG))[1].feature_layers
    features = migrations.begun_features_folder(folder, recipe.corpus.features_folder)
    with contextlib.suppress(InputError, KeyError, TypeError):
        return tuple(read_json(features / "features.json")["settings"]["layers"][:-1])
    return ()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Reads the lines of `metrics.jsonl`, and skips any that are damaged."""
    path, records = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def rewind_metrics(folder: Path, step: int) -> None:
    """Drops the lines after a checkpoint's step, since those steps will be taken again."""
    kept = [record for record in read_metrics(folder) if record["step"] <= step]
    if len(kept) < step:
        path = folder / "metrics.jsonl"
        log.warning("%s has lost the lines of %d of %d steps", path, step - len(kept), step)
    if jax.process_index() == 0:
        write_atomically(folder / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in kept))


def append_metrics(folder: Path, record: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        path = folder / "metrics.jsonl"
        with naming(path), path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def plot_metrics(folder: Path, first_taus: Mapping[str, float]) -> None:
    """Draws `metrics.png`, if the `plots` extra is installed."""
    if jax.process_index() == 0 and importlib.util.find_spec("matplotlib"):
        records = [{"step": 0, **first_taus}, *read_metrics(folder)]
        plots.save(plots.training_curves(records), folder / "metrics.png")
