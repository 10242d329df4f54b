"""Speculative decoding with DFlash drafters and DDTree draft trees.

The names in `__all__`, here and in `tree`, `drafters`, `targets`, `layers`, `grammar`,
`evaluation`, `plots`, `pallas` and `training`, are the public interface.
"""

from typing import TYPE_CHECKING, Any

from ddtree_jax import lazy
from ddtree_jax.files import storage as _storage

if TYPE_CHECKING:
    from ddtree_jax.decode.loop import prefill, run
    from ddtree_jax.decode.round import build, commit, draft, verify
    from ddtree_jax.decode.rules import Node
    from ddtree_jax.drafters.loading import load_drafter, save_drafter
    from ddtree_jax.engine.batches import new_state
    from ddtree_jax.engine.engine import Engine
    from ddtree_jax.engine.generation import generate, stream
    from ddtree_jax.engine.policies import Adaptive, BatchThreshold, FixedBudget, Sized
    from ddtree_jax.engine.reply import Reply
    from ddtree_jax.engine.request import Request
    from ddtree_jax.errors import InputError
    from ddtree_jax.ops.attention.entry import tree_attention
    from ddtree_jax.targets.loading import load_target
    from ddtree_jax.training.step import train_step
    from ddtree_jax.tree import BestFirst, Chain

# Imported on first use, so that `ddtree --help` does not wait for JAX.
_export = lazy.exports(
    __name__,
    {
        "decode.loop": ("prefill", "run"),
        "decode.round": ("build", "commit", "draft", "verify"),
        "decode.rules": ("Node",),
        "drafters.loading": ("load_drafter", "save_drafter"),
        "engine.generation": ("generate", "stream"),
        "engine.policies": ("Adaptive", "BatchThreshold", "FixedBudget", "Sized"),
        "engine.reply": ("Reply",),
        "engine.request": ("Request",),
        "engine.batches": ("new_state",),
        "engine.engine": ("Engine",),
        "errors": ("InputError",),
        "ops.attention.entry": ("tree_attention",),
        "targets.loading": ("load_target",),
        "training.step": ("train_step",),
        "tree": ("BestFirst", "Chain"),
    },
)

__all__ = [
    "Adaptive",
    "BatchThreshold",
    "BestFirst",
    "Chain",
    "Engine",
    "FixedBudget",
    "InputError",
    "Node",
    "Reply",
    "Request",
    "Sized",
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
    if name in __all__ and name != "InputError":
        _storage.check_platform()
    return _export(name)


def __dir__() -> list[str]:
    return __all__
