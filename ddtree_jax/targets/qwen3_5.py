"""Qwen3.5 and Qwen3.6, dense and MoE: alone, or as the text model of a multimodal checkpoint."""

from collections.abc import Mapping
from typing import Any

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import FULL, check_layer_types, parse_stack, with_defaults
from ddtree_jax.layers.experts import Experts
from ddtree_jax.layers.gated_delta import GatedDelta
from ddtree_jax.layers.layer import FeedForward, Layer, Mixer, Mlp
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.dense import assemble
from ddtree_jax.targets.target import Target

_RECURRENT = "linear_attention"
_NORM_OFFSET = 1.0  # Its norms store their scale less 1.


def qwen3_5(raw: Mapping[str, Any], scope: Scope) -> Target:
    sparse = "moe" in raw["model_type"]
    config = with_defaults(raw.get("text_config", raw), f"qwen3_5{'_moe' * sparse}_text")
    stack = parse_stack(config, config.layer_types, partial_rope=True)
    check_layer_types(stack, FULL, _RECURRENT)
    hidden, bias = stack.hidden_size, config.attention_bias

    def mixer(at: Scope, index: int) -> Mixer:
        if stack.layer_types[index] == FULL:
            return Attention.declare(
                at / "self_attn",
                stack,
                index,
                head_norms=True,
                input_bias=bias,
                output_bias=bias,
                gated=True,
                norm_offset=_NORM_OFFSET,
            )
        return GatedDelta.declare(
            at / "linear_attn",
            hidden,
            keys=(config.linear_num_key_heads, config.linear_key_head_dim),
            values=(config.linear_num_value_heads, config.linear_value_head_dim),
            taps=config.linear_conv_kernel_dim,
            epsilon=stack.norm_epsilon,
        )

    def mlp(at: Scope) -> FeedForward:
        if not sparse:
            return Mlp.declare(at / "mlp", hidden, stack.mlp_size)
        return Experts.declare(
            at / "mlp",
            hidden,
            config.moe_intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            normalise=True,
            shared_size=config.shared_expert_intermediate_size,
        )

    def layer(at: Scope, index: int) -> Layer:
        return Layer.declare(at, stack, mixer(at, index), mlp(at), _NORM_OFFSET)

    scope.skip("mtp.", "model.visual.")
    nested = scope.stored_shape("model.language_model.norm.weight") is not None
    split = {"recurrent heads": config.linear_num_value_heads}
    if sparse:
        split["expert columns"] = config.moe_intermediate_size
    return assemble(
        scope,
        stack,
        layer,
        tied=raw.get("tie_word_embeddings", config.tie_word_embeddings),
        split=split,
        repeated={"recurrent key heads": config.linear_num_key_heads},
        body="model.language_model" if nested else "model",
        norm_offset=_NORM_OFFSET,
    )
