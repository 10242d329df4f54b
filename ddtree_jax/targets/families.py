"""Target families. Each is a file with a function that names its layers and tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.linear import join
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.layers.storage.schemes import formats_of
from ddtree_jax.ops.mesh import MODEL
from ddtree_jax.targets import dense, qwen3_5, qwen3_moe
from ddtree_jax.targets.target import Target

_FAMILIES: dict[str, Callable[[Mapping[str, Any], Scope], Target]] = {
    "llama": dense.llama,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "qwen3_moe": qwen3_moe.qwen3_moe,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5,
}
_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration")


def declare_target(raw: Mapping[str, Any], scope: Scope) -> Target:
    """The skeleton of the target that a config.json describes."""
    with reading("the target's config.json"):
        family = raw.get("model_type")
        architecture = (raw.get("architectures") or ["ForCausalLM"])[0]
        if "Draft" in architecture:
            raise InputError(f"{architecture} is a drafter; give it as the drafter, not the target")
        if family not in _FAMILIES or not architecture.endswith(_LANGUAGE_MODELS):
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
        if scheme := raw.get("quantization_config") or raw.get("text_config", {}).get(
            "quantization_config"
        ):
            scope = dataclasses.replace(scope, formats=formats_of(scheme))
        declared = _FAMILIES[family](raw, scope)
    # A device's share of a joined weight would not be its share of each part.
    skeleton = join(declared) if scope.mesh.shape[MODEL] == 1 else declared
    return skeleton.replace(names=Names.of(skeleton, declared))
