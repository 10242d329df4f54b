"""A run on disk: its recipe, checkpoints, metrics and best drafter."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
from orbax.checkpoint import v1 as orbax

from ddtree_jax import plots
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import (
    claim_folder,
    read_json,
    read_manifest,
    write_atomically,
    write_json,
)
from ddtree_jax.models.drafter_config import DrafterConfig, exported_config, parse_drafter_config
from ddtree_jax.training.recipe import Recipe, flatten, unflatten
from ddtree_jax.training.step import TrainState

RUN_VERSION = 1
_KEPT_CHECKPOINTS = 3


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held by the first process of a run. The system releases it if that process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            if jax.process_index() == 0:
                held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"another run is writing to {folder}; wait for it, or choose another --output"
            ) from error
        yield


def claim_run(folder: Path, recipe: Recipe, inputs: dict[str, str]) -> None:
    """`inputs` are digests of what the recipe only names, such as the prompt files' content."""
    digests = {f"digest of the {name}": value for name, value in inputs.items()}
    claim_folder(folder, "run", RUN_VERSION, flatten(recipe) | digests)


def stored_recipe(folder: Path) -> Recipe:
    settings = read_manifest(folder, "run", RUN_VERSION)
    return unflatten({key: value for key, value in settings.items() if " " not in key})


def write_drafter_config(folder: Path, config: DrafterConfig) -> None:
    if jax.process_index() == 0:
        write_json(folder / "drafter-config.json", exported_config(config))


def read_drafter_config(folder: Path) -> DrafterConfig:
    return parse_drafter_config(read_json(folder / "drafter-config.json"))


def _by_path(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}


class Checkpoints:
    """The latest few. One appears only when it is whole, and an old one goes only after that."""

    def __init__(self, folder: Path) -> None:
        self._checkpointer = orbax.training.Checkpointer(
            (folder / "checkpoints").resolve(),
            preservation_policy=orbax.training.preservation_policies.LatestN(_KEPT_CHECKPOINTS),
        )

    @property
    def steps(self) -> list[int]:
        return sorted(checkpoint.step for checkpoint in self._checkpointer.checkpoints)

    def save(self, step: int, state: TrainState) -> None:
        self._checkpointer.save(step, _by_path(state), force=True)

    def load(self, step: int, abstract: TrainState) -> TrainState:
        wanted = _by_path(abstract)
        try:
            arrays = self._checkpointer.load(step, wanted)
        except Exception as error:
            raise InputError(
                f"checkpoint {step} in {self._checkpointer.directory} cannot be read "
                f"({str(error)[:200]}); delete its folder to fall back on the one before"
            ) from error
        state: TrainState = jax.tree.unflatten(
            jax.tree.structure(abstract), [arrays[key] for key in wanted]
        )
        return state

    def close(self) -> None:
        self._checkpointer.close()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n") if path.exists() else [""]
    # What follows the last newline is a line that a kill cut short.
    return [json.loads(line) for line in lines[:-1]]


def rewind_metrics(folder: Path, step: int) -> list[dict[str, Any]]:
    """Forgets the steps after a checkpoint, which will be taken again."""
    kept = [record for record in read_metrics(folder) if record["step"] <= step]
    if jax.process_index() == 0:
        write_atomically(folder / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in kept))
    return kept


def append_metrics(folder: Path, record: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")


def plot_metrics(folder: Path) -> None:
    """Does nothing without the `plots` extra."""
    if jax.process_index() == 0 and importlib.util.find_spec("matplotlib"):
        plots.save(plots.training_curves(read_metrics(folder)), folder / "metrics.png")
