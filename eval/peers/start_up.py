"""Times a whole warm command for two tokens in several checkouts, which take turns."""

import os
import statistics
import sys
import time
from pathlib import Path

import llama_build
import tyro

_COMMAND = ("-m", "ddtree_jax", "generate", "Name a planet.", "--max-new-tokens", "2")


def seconds(checkout: Path) -> float:
    # `python -m` imports from the working folder first.
    os.chdir(checkout)
    started = time.perf_counter()
    llama_build.run(sys.executable, *_COMMAND)
    return time.perf_counter() - started


def main(checkouts: tuple[Path, ...], /, repeats: int = 5) -> None:
    """Prints each checkout's median, after a run that fills the caches.

    Args:
        checkouts: Of this repository. Each is compared with the first.
        repeats: Timed runs of each.
    """
    if repeats < 1 or not checkouts or not all((c / "ddtree_jax").is_dir() for c in checkouts):
        raise SystemExit("give folders that hold ddtree_jax, and at least one repeat")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Python's own cache is warm too
    folders = [checkout.absolute() for checkout in checkouts]
    turns = [[seconds(folder) for folder in folders] for _ in range(1 + repeats)]
    medians = [statistics.median(times) for times in zip(*turns[1:], strict=True)]
    for checkout, median in zip(checkouts, medians, strict=True):
        print(f"{checkout}: {median:.2f} s ({median / medians[0]:.2f})")


if __name__ == "__main__":
    tyro.cli(main)
