"""Public names that are imported on first use."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def exports(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, given the names that each module of `ddtree_jax` supplies."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(importlib.import_module(f"ddtree_jax.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
