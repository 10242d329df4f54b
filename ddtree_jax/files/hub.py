"""Rows of a data set on the Hugging Face hub, through the `datasets` extra."""

from collections.abc import Iterator
from typing import Any

from ddtree_jax.errors import InputError

HUB = "hub:"


def hub_records(source: str) -> Iterator[tuple[Any, str]]:
    """Each row of `hub:NAME[:CONFIG][@SPLIT]`, and where it stands. The default split is train."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"{source} needs datasets; pip install 'ddtree-jax[datasets]'") from error
    location, _, split = source.removeprefix(HUB).partition("@")
    name, _, config = location.partition(":")
    try:
        rows = datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # It has no common type for a bad name, split, file or connection.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"cannot load {source} ({cause}); check its name and split") from error
    for number, row in enumerate(rows, 1):
        yield row, f"{source}, row {number}"
