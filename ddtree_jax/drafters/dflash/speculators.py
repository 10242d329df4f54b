"""The config.json of the speculators library, to and from z-lab's."""

from collections.abc import Mapping
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.layers.config import FULL

_LLAMA_KEYS = ("model_type", "mlp_bias", "pretraining_tp")


def is_speculators(raw: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in raw or "speculators_config" in raw


def to_z_lab(raw: Mapping[str, Any]) -> dict[str, Any]:
    """What z-lab's format cannot say, the reduced vocabulary and the window, stays in `raw`."""
    if (kind := raw.get("speculators_model_type")) != "dflash":
        raise InputError(f"speculators' {kind} drafters are not supported; use a DFlash drafter")
    layers = dict(raw["transformer_layer_config"])
    for key, neutral in (
        ("sample_from_anchor", False),
        ("mlp_bias", False),
        ("target_hidden_size", layers["hidden_size"]),
    ):
        if (value := raw.get(key, layers.get(key))) not in (None, neutral):
            raise InputError(
                f"the drafter sets {key} = {value!r}, which is not supported; use one without it"
            )
    # Its trainer builds Qwen3 layers whatever the model type, and rotates the whole head.
    layers = _without(layers, *_LLAMA_KEYS, "partial_rotary_factor")
    if rope := layers.get("rope_parameters"):
        layers["rope_parameters"] = _without(rope, "partial_rotary_factor")
    return layers | {
        "architectures": ["DFlashDraftModel"],
        "head_dim": layers.get("head_dim")
        or layers["hidden_size"] // layers["num_attention_heads"],
        "layer_types": layers.get("layer_types") or [FULL] * layers["num_hidden_layers"],
        "use_sliding_window": True,
        "is_causal": False if raw.get("sliding_window_non_causal") else None,
        "block_size": raw.get("block_size", 8),
        "mask_token_id": raw["mask_token_id"],
        "target_layer_ids": [layer - 1 for layer in raw["aux_hidden_state_layer_ids"]],
    }


def from_z_lab(raw: Mapping[str, Any], draft_vocab_size: int, target_name: str) -> dict[str, Any]:
    """For a new drafter with a reduced vocabulary, which only this format can hold."""
    settings, block_size = raw["dflash_config"], raw["block_size"]
    layers = _without(raw, "architectures", "dflash_config", "block_size", "num_target_layers")
    proposal = {"proposal_type": "greedy", "speculative_tokens": block_size - 1}
    return {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "speculators_config": {
            "algorithm": "dflash",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": [], "name_or_path": target_name},
        },
        "transformer_layer_config": layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in settings["target_layer_ids"]],
        "block_size": block_size,
        "mask_token_id": settings["mask_token_id"],
        "draft_vocab_size": draft_vocab_size,
    }


def _without(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
