"""Target families. Each is a file with a function that names its layers and tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.models.config import reading
from ddtree_jax.models.families import dense
from ddtree_jax.models.target import Target
from ddtree_jax.models.weights import Scope

_FAMILIES: dict[str, Callable[[Mapping[str, Any], Scope], Target]] = {
    "llama": dense.llama,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
}


def declare_target(raw: Mapping[str, Any], scope: Scope) -> Target:
    """The skeleton of the target that a config.json describes."""
    with reading("the target's config.json"):
        family = raw.get("model_type")
        architecture = (raw.get("architectures") or ["ForCausalLM"])[0]
        if "Draft" in architecture:
            raise InputError(f"{architecture} is a drafter; give it as the drafter, not the target")
        if family not in _FAMILIES or not architecture.endswith("ForCausalLM"):
            name = architecture if family in _FAMILIES else f"the model type {family!r}"
            raise InputError(
                f"{name} is not supported; use a causal language model of type "
                f"{', '.join(_FAMILIES)}"
            )
        if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
            raise InputError(
                "the target's auto_map asks for remote code, which is never run; use a model "
                "that transformers supports by itself"
            )
        return _FAMILIES[family](raw, scope)
