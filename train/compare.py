"""Short runs that each change one thing in the bundled drafter's recipe, and their table."""

import json
from pathlib import Path
from typing import Any

import tyro

from ddtree_jax.cli import console
from ddtree_jax.files import write_atomically
from ddtree_jax.training import read_recipe, train
from ddtree_jax.training.run_folder import read_metrics

PROMPTS = 8192
# The recipe but for this is the row `dflash2`.
BASE: dict[str, Any] = {"drafter.kind": "dflash"}
CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "adamw": {"optimiser.name": "adamw", "optimiser.learning_rate": 2e-3},
    "rate-6e-3": {"optimiser.learning_rate": 6e-3},
    "token-labels": {"loss.labels": "tokens"},
    "d-pace": {"loss.weights": "d-pace"},
    "1-layer": {"drafter.layers": 1},
    "3-layers": {"drafter.layers": 3, "drafter.mlp_size": 832},
    "block-12": {"drafter.block_size": 12},
    "late-features": {"drafter.feature_layers": (18, 23, 26, 28)},
    "dflash2": {"drafter.kind": "dflash2"},
    "eighth-of-the-data": {"prompt_count": PROMPTS // 8},
}


def run_one(name: str, prompts: Path, output: Path, target: str | None) -> dict[str, Any]:
    change, path = dict(CHANGES[name]), output / f"{name}.jsonl"
    count, keys = change.pop("prompt_count", None), {"prompts": [str(path)], "target": target}
    recipe = read_recipe(Path(__file__).parent / "bundled.toml", **keys | BASE | change)
    rows = prompts.read_text().splitlines(keepends=True)[:PROMPTS]
    # The run holds out evenly spaced documents; a smaller corpus keeps those, to be comparable.
    held_out = recipe.corpus.held_out
    if count:
        spaced = {i * (len(rows) - 1) // (held_out - 1) for i in range(held_out)}
        places = {i * (count - 1) // (held_out - 1) for i in range(held_out)}
        held = iter(rows[i] for i in sorted(spaced))
        others = iter(row for i, row in enumerate(rows) if i not in spaced)
        rows = [next(held if i in places else others) for i in range(count)]
    write_atomically(path, "".join(rows))
    train(recipe, output / name, fit=False)
    last = read_metrics(output / name)[-1]
    return {"change": name, **{key: round(last[key], 3) for key in ("tau_chain", "tau_tree")}}


def main(
    prompts: Path,
    output: Path = Path("runs/compare"),
    changes: tuple[str, ...] = tuple(CHANGES),
    target: str | None = None,
) -> None:
    """Prints a line for each change, with tau on held-out prompts."""
    console.start_jax()
    for name in changes:
        console.write(json.dumps(run_one(name, prompts, output, target)) + "\n")


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
