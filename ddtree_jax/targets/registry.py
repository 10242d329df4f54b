"""Target families. Each is a file with a function that names its layers and tensors."""

import dataclasses
import json

from ddtree_jax.errors import InputError
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.linear import join
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.layers.weights.schemes import formats_of
from ddtree_jax.ops.mesh import MODEL
from ddtree_jax.targets import (
    deepseek,
    deepseek_sparse,
    dense,
    gemma,
    gpt_oss,
    granite,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from ddtree_jax.targets.family import Family, MtpParts, Raw
from ddtree_jax.targets.own_family import TargetKind, declare_own
from ddtree_jax.targets.target import Target

_QWEN3_5 = Family(qwen3_5.qwen3_5, qwen3_5.mtp)
_FAMILIES = {
    "llama": Family(dense.llama),
    "mistral": Family(dense.mistral),
    "ministral": Family(dense.mistral),
    "smollm3": Family(smollm3.smollm3),
    "granite": Family(granite.granite),
    "granitemoe": Family(granite.granite),
    "qwen2": Family(dense.qwen2),
    "qwen3": Family(dense.qwen3),
    "qwen3_moe": Family(qwen3_moe.qwen3_moe),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "kimi_k25": deepseek.DEEPSEEK_V3,
    "glm4_moe": deepseek.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "deepseek_v32": deepseek_sparse.DEEPSEEK_V32,
    "glm_moe_dsa": deepseek_sparse.GLM5,
    "gemma3": Family(gemma.gemma3),
    "gemma3_text": Family(gemma.gemma3),
    "gemma4": Family(gemma.gemma4),
    "gemma4_text": Family(gemma.gemma4),
    "gemma4_unified": Family(gemma.gemma4),
    "gemma4_unified_text": Family(gemma.gemma4),
    "gpt_oss": Family(gpt_oss.gpt_oss),
}
_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration")


def declare_target(raw: Raw, scope: Scope, kind: TargetKind | None = None) -> Target:
    """The skeleton of the target that a config.json describes, in a user's family if given."""
    with reading("the target's config.json"):
        scope = _with_formats(raw, scope)
        declared = (
            _family(raw).target(raw, scope) if kind is None else declare_own(kind, raw, scope)
        )
    # Projections are fused only without tensor parallelism: a device's shard of a fused weight
    # would not be its shard of each part.
    skeleton = join(declared) if scope.mesh.shape[MODEL] == 1 else declared
    return skeleton.replace(names=Names.of(skeleton, declared), config_json=json.dumps(raw))


def declare_mtp(raw: Raw, scope: Scope) -> MtpParts:
    """The skeleton of a target's MTP head, with its projections not yet fused.

    `scope` is that of the whole checkpoint.
    """
    with reading("the target's config.json"):
        family = _FAMILIES.get(raw.get("model_type", ""))
        if (declare := family and family.mtp) is None:
            having = ", ".join(name for name, family in _FAMILIES.items() if family.mtp)
            raise InputError(
                f"a target of type {raw.get('model_type')} has no MTP head; use another drafter, "
                f"or a target of type {having}"
            )
        return declare(raw, _with_formats(raw, scope))


def _family(raw: Raw) -> Family:
    kind = raw.get("model_type")
    architecture = (raw.get("architectures") or ["ForCausalLM"])[0]
    if "Draft" in architecture:
        raise InputError(f"{architecture} is a drafter; give it as the drafter, not the target")
    if kind not in _FAMILIES or not architecture.endswith(_LANGUAGE_MODELS):
        name = architecture if kind in _FAMILIES else f"the model type {kind!r}"
        raise InputError(
            f"{name} is not supported; declare its family in a file, as examples/family.py does, "
            "and give --target-kind FILE.py:NAME (kind= in Python), or use a causal language model "
            f"of type {', '.join(_FAMILIES)}"
        )
    code = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code is not None and code.rpartition(".")[2] not in _FAMILIES[kind].known_code:
        raise InputError(
            "the target's auto_map asks for remote code, which is never run; use a model "
            "that transformers supports by itself"
        )
    return _FAMILIES[kind]


def _with_formats(raw: Raw, scope: Scope) -> Scope:
    scheme = raw.get("quantization_config") or raw.get("text_config", {}).get("quantization_config")
    return dataclasses.replace(scope, formats=formats_of(scheme)) if scheme else scope
