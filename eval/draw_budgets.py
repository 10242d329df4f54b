"""One figure from several results of `ddtree ablate --output`, with a row of panels for each."""

import json
from pathlib import Path

import tyro

from ddtree_jax import plots


def main(results: list[Path], output: Path) -> None:
    panels = {}
    for result in (json.loads(path.read_text()) for path in results):
        points = [
            plots.Point(row["shape"], row["budget"], row["tau"]["value"], row["tokens_per_second"])
            for row in result["rows"]
        ]
        title = f"temperature {result['settings']['temperature']:g}"
        panels[title] = plots.Curves(points, result["plain_tokens_per_second"])
    plots.save(plots.budget_curves(panels), output)


if __name__ == "__main__":
    tyro.cli(main)
