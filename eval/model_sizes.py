"""The sizes of published models, for programs that need no weights."""

from typing import Any

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.dflash.config import default_feature_layers
from ddtree_jax.drafters.kinds import declare, parse_config
from ddtree_jax.layers.skeleton import Scope

QWEN3_8B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
MODELS = {
    "Qwen3-8B": QWEN3_8B,
    "Qwen3-30B-A3B": QWEN3_8B
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen3.6-27B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,  # every fourth has attention
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 262_144,
    },
}


def drafter_for(target: dict[str, Any], scope: Scope, **heads: int) -> Drafter:
    """A skeleton of DFlash's five layers and block of 16, with Qwen3-8B's heads unless given."""
    depth = target["num_hidden_layers"]
    shared = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
    layers = list(default_feature_layers(depth, 5))
    own = {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": min(depth, 5),
        "num_target_layers": depth,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": layers},
    }
    raw = QWEN3_8B | {key: target[key] for key in shared} | own | heads
    return declare(*parse_config(raw), scope)
