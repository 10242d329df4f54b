"""Writes a trained drafter as a folder, with a model card that says how it was made."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.compact import COMPACT_FILE, read_compact
from ddtree_jax.drafters.engines import RELEASES, engine_support
from ddtree_jax.drafters.kinds import KINDS, Kind
from ddtree_jax.drafters.loading import (
    SHAPES_FILE,
    check_replaceable,
    save_drafter,
    weights_checksum,
)
from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import CONFIG_FILE, split_revision
from ddtree_jax.files.storage import digest, local_path, replacing_folder, write_atomically
from ddtree_jax.files.tensors import write_tensors
from ddtree_jax.layers.checkpoint import WEIGHTS_FILE
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.progress import log
from ddtree_jax.settings import from_table
from ddtree_jax.targets.loading import load_target
from ddtree_jax.targets.own_family import TargetKind
from ddtree_jax.training.recipe import OptimiserRecipe
from ddtree_jax.training.run.checkpoints import Checkpoints
from ddtree_jax.training.run.run_folder import (
    read_metrics,
    shapes_in,
    stored_recipe,
    stored_skeleton,
    with_first_shapes,
)
from ddtree_jax.training.setup import SIZE_KEYS, abstract_state, make_optimiser

_CARD = """\
---
base_model: {base_model}
tags: [{kind}, speculative-decoding]
---

# A drafter for {target}

A {summary} of {parameters:.1f}M parameters.
Its block size is {block}. `ddtree train` trained it for {step} steps.
{acceptance}
## Use

```sh
{commands}
```

{engines}

Only ddtree-jax reads `shapes.npz`, and the shortlist and window under `ddtree` in `config.json`.

## Recipe

```toml
{recipe}
```
"""
_CARD_FILE = "README.md"
# A model card's last line holds its digest, by which a run knows that nobody has edited it.
_CARD_SEAL = "\n<!-- ddtree-jax {} -->\n"
# Paths on the trainer's machine mean nothing to the card's reader.
_LOCAL_KEYS = ("prompts", "corpus.folder", "corpus.features_folder")


def write_drafter(
    folder: Path, drafter: Drafter, recipe: Mapping[str, Any], record: Mapping[str, Any]
) -> None:
    """Replaces `folder` with the drafter and its model card.

    Args:
        recipe: The run's recipe, as `flatten` gives it.
        record: The line of the run's metrics for the drafter's step.
    """
    check_replaceable(folder)
    with replacing_folder(folder) as scratch:
        save_drafter(drafter, scratch)
        write_atomically(scratch / _CARD_FILE, _card(drafter, recipe, record))
        if folder.exists():
            _keep_users_files(folder, scratch)


def rewrite_card(
    folder: Path,
    drafter: Drafter,
    recipe: Mapping[str, Any],
    record: Mapping[str, Any],
    report: str,
) -> None:
    """Adds the run's report to a drafter's card, unless somebody has edited the card."""
    path, card = folder / _CARD_FILE, _card(drafter, recipe, record, report)
    old = path.read_text("utf-8", "replace") if path.is_file() else ""
    if _is_sealed(old) and report not in old:
        write_atomically(path, card)


def _keep_users_files(old: Path, new: Path) -> None:
    """Copies the files that a user put beside a run's drafter, and an edited model card."""
    ours = (CONFIG_FILE, WEIGHTS_FILE, SHAPES_FILE, _CARD_FILE)
    shutil.copytree(
        old,
        new,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda folder, _: ours if Path(folder) == old else (),
    )
    if (card := old / _CARD_FILE).is_file() and not _is_sealed(card.read_text("utf-8", "replace")):
        names = (f"README.{number}.md" for number in itertools.count(1))
        name = next(name for name in names if not (new / name).exists())
        shutil.copyfile(card, new / name)
        log.warning("keeping %s as %s, since it may have been edited", card, name)


def _is_sealed(text: str) -> bool:
    card = text.rpartition(_CARD_SEAL.partition("{}")[0])[0]
    return text == card + _CARD_SEAL.format(digest(card))


def _card(
    drafter: Drafter, recipe: Mapping[str, Any], record: Mapping[str, Any], report: str = ""
) -> str:
    acceptance = ""
    if "tau_tree" in record:
        acceptance = (
            f"\nOn held-out answers it commits {record['tau_chain']:.2f} tokens a round as a "
            f"chain, and {record['tau_tree']:.2f} as a tree of 15 nodes.\n"
        )
    settings = {k: v for k, v in recipe.items() if v is not None and k not in _LOCAL_KEYS}
    if settings.get("drafter.start_from"):  # That drafter's kind and sizes overrule the recipe's.
        unused = {f"drafter.{key}" for key in SIZE_KEYS}
        unused |= {"drafter.kind"} if settings["drafter.kind"] in KINDS else set()
        settings = {key: value for key, value in settings.items() if key not in unused}
    for key in ("drafter.kind", "loss.function"):
        if key in settings and settings[key] not in KINDS:
            settings[key] = f"FILE.py:{settings[key]}"
    summary, our_commands = drafter.model_card(recipe["target"])
    support = engine_support(drafter, recipe["target"])
    verdicts = [
        f"- **{engine} {RELEASES[engine]}** "
        + (
            f"gets no command: {'; '.join(reasons)}."
            if reasons
            else "computes the same drafter, going by its source. The command has not been run."
        )
        for engine, _, reasons in support
    ]
    card = _CARD.format(
        base_model=split_revision(recipe["target"])[0],
        target=recipe["target"],
        kind=drafter.kind,
        summary=summary,
        commands="\n".join([our_commands, *(each.command for each in support if each.command)]),
        engines="\n".join(verdicts),
        parameters=sum(x.size for x in jax.tree.leaves(drafter)) / 1e6,
        block=drafter.config.block_size,
        step=record["step"],
        acceptance=acceptance + f"\n{report}\n" * bool(report),
        recipe="\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()),
    )
    return card + _CARD_SEAL.format(digest(card))


def _check_empty(output: Path) -> None:
    if local_path(output).exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder; remove it, or choose another --output")


def export_compact(folder: Path, output: Path) -> None:
    """Copies a compact drafter, with its weights expanded to bfloat16 for other programs."""
    _check_empty(output)
    with replacing_folder(output.resolve()) as scratch:
        for path in folder.iterdir():
            if path.name == COMPACT_FILE:
                write_tensors(scratch / WEIGHTS_FILE, read_compact(path), format="pt")
            elif path.is_file():
                write_atomically(scratch / path.name, path.read_bytes())


def export(
    run: Path,
    output: Path,
    step: int | None = None,
    kind: Kind | None = None,
    target_kind: TargetKind | None = None,
) -> int:
    """Writes the drafter of a run's checkpoint, by default the latest, and returns its step."""
    recipe = stored_recipe(run)
    _check_empty(output)
    with contextlib.closing(Checkpoints(run, recipe)) as checkpoints:
        if not checkpoints.steps:
            raise InputError(f"{run} has no checkpoint yet; train for longer")
        step = checkpoints.steps[-1] if step is None else step
        if step not in checkpoints.steps:
            kept = " or ".join(map(str, checkpoints.steps))
            raise InputError(f"{run} has no checkpoint of step {step}; use {kept}")
        own = {k.partition(".")[2]: v for k, v in recipe.items() if k.startswith("optimiser.")}
        optimiser = make_optimiser(from_table(OptimiserRecipe, own, "the run"), recipe["steps"])
        mesh = make_mesh()
        state = checkpoints.load(
            step, abstract_state(stored_skeleton(run, kind, mesh), optimiser, mesh)
        )
    records = {record["step"]: record for record in read_metrics(run)}
    drafter = state.drafter
    if type(drafter).for_decoding is not Drafter.for_decoding:  # Only then is the target needed.
        drafter = drafter.for_decoding(load_target(recipe["target"], kind=target_kind))
    drafter = with_first_shapes(run, drafter)
    write_drafter(output.resolve(), drafter, recipe, records.get(step, {"step": step}))
    # Shapes that the run has fitted suit only its best weights.
    fitted = shapes_in(run / "drafter")
    if fitted and weights_checksum(output) == weights_checksum(run / "drafter"):
        write_atomically(output / SHAPES_FILE, fitted)
    return step
