"""Converts a config.json between the format of the speculators library and z-lab's."""

from collections.abc import Collection, Mapping
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import split_revision
from ddtree_jax.layers.config import FULL

_LLAMA_KEYS = ("model_type", "mlp_bias", "pretraining_tp")
# The library's defaults for keys that are left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


def is_speculators(raw: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in raw or "speculators_config" in raw


def to_z_lab(raw: Mapping[str, Any], settings: Collection[str]) -> dict[str, Any]:
    """Converts a config.json of speculators to z-lab's format.

    `settings` are the keys that mean the same in both. What z-lab's format cannot express, the
    reduced vocabulary and the window, stays in `raw`.
    """
    raw = {**_DEFAULTS.get(raw["speculators_model_type"], {}), **raw}
    _check_layout(raw)
    layers = dict(raw["transformer_layer_config"])
    for key, neutral in (("mlp_bias", False), ("target_hidden_size", layers["hidden_size"])):
        if (value := raw.get(key, layers.get(key))) not in (None, neutral):
            raise InputError(
                f"the drafter sets {key} = {value!r}, which is not supported; use one without it"
            )
    # Its trainer builds Qwen3 layers whatever the model type, and rotates the whole head.
    layers = _without(layers, *_LLAMA_KEYS, "partial_rotary_factor")
    if rope := layers.get("rope_parameters"):
        layers["rope_parameters"] = _without(rope, "partial_rotary_factor")
    return layers | {
        **{key: raw[key] for key in settings if key in raw},
        "head_dim": layers.get("head_dim")
        or layers["hidden_size"] // layers["num_attention_heads"],
        "layer_types": layers.get("layer_types") or [FULL] * layers["num_hidden_layers"],
        "use_sliding_window": True,
        "is_causal": False if raw.get("sliding_window_non_causal") else raw.get("is_causal"),
        "block_size": raw.get("block_size", 8),
        "mask_token_id": raw["mask_token_id"],
        "target_layer_ids": [layer - 1 for layer in raw["aux_hidden_state_layer_ids"]],
    }


def _check_layout(raw: Mapping[str, Any]) -> None:
    """Refuses a DSpark config that leaves open whether its layout is shifted.

    Without `sample_from_anchor`, speculators takes DSpark to be shifted and vLLM does not.
    """
    if raw["speculators_model_type"] != "dspark" or raw.get("sample_from_anchor") is not None:
        return
    methods = raw.get("speculators_config", {}).get("proposal_methods", ())
    if raw.get("block_size", 8) not in (method.get("speculative_tokens") for method in methods):
        raise InputError(
            "the drafter's config.json does not say which slot predicts what; set "
            "sample_from_anchor to true if it was trained to draft block_size tokens, else to false"
        )


def header(kind: str, drafts: int, target_name: str) -> dict[str, Any]:
    """The keys with which a config.json of speculators names its kind and its target."""
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"architectures": [], "name_or_path": split_revision(target_name)[0]},
        },
    }


def from_z_lab(
    raw: Mapping[str, Any], kind: str, drafts: int, draft_vocab_size: int, target_name: str
) -> dict[str, Any]:
    """Converts a new drafter's config.json to speculators' format.

    Only that format can hold a reduced vocabulary.
    """
    settings, block_size = raw["dflash_config"], raw["block_size"]
    layers = _without(raw, "architectures", "dflash_config", "block_size", "num_target_layers")
    return {
        "architectures": raw["architectures"],
        **header(kind, drafts, target_name),
        "transformer_layer_config": layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in settings["target_layer_ids"]],
        "block_size": block_size,
        "mask_token_id": settings["mask_token_id"],
        "draft_vocab_size": draft_vocab_size,
    }


def _without(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
