"""Speculative decoding with DFlash drafters and DDTree draft trees.

The names in `__all__`, here and in `tree`, `grammar`, `evaluation`, `plots`, `pallas` and
`training`, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddtree_jax.decode.engine import Engine
    from ddtree_jax.decode.generation import generate, stream
    from ddtree_jax.decode.loop import prefill, run
    from ddtree_jax.decode.policies import Adaptive, BatchThreshold, FixedBudget
    from ddtree_jax.decode.reply import Reply
    from ddtree_jax.decode.request import Request
    from ddtree_jax.decode.round import build, commit, draft, verify
    from ddtree_jax.decode.state import new_state
    from ddtree_jax.errors import InputError
    from ddtree_jax.models.loading import load_drafter, load_target, save_drafter
    from ddtree_jax.pallas import tree_attention
    from ddtree_jax.training.step import train_step
    from ddtree_jax.tree import BestFirst, Chain

# Imported on first use, so that `ddtree --help` does not wait for JAX.
_HOMES = {
    "decode.engine": ("Engine",),
    "decode.generation": ("generate", "stream"),
    "decode.loop": ("prefill", "run"),
    "decode.policies": ("Adaptive", "BatchThreshold", "FixedBudget"),
    "decode.reply": ("Reply",),
    "decode.request": ("Request",),
    "decode.round": ("build", "commit", "draft", "verify"),
    "decode.state": ("new_state",),
    "errors": ("InputError",),
    "models.loading": ("load_drafter", "load_target", "save_drafter"),
    "pallas": ("tree_attention",),
    "training.step": ("train_step",),
    "tree": ("BestFirst", "Chain"),
}

__all__ = [
    "Adaptive",
    "BatchThreshold",
    "BestFirst",
    "Chain",
    "Engine",
    "FixedBudget",
    "InputError",
    "Reply",
    "Request",
    "build",
    "commit",
    "draft",
    "generate",
    "load_drafter",
    "load_target",
    "new_state",
    "prefill",
    "run",
    "save_drafter",
    "stream",
    "train_step",
    "tree_attention",
    "verify",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
