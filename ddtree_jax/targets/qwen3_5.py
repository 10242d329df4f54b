"""Qwen3.5 and Qwen3.6, dense and MoE: alone, or as the text model of a multimodal checkpoint."""

import dataclasses
import functools
from typing import Any

import jax
from flax import struct

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import (
    FULL,
    StackConfig,
    check_layer_types,
    parse_stack,
    with_defaults,
)
from ddtree_jax.layers.gated_delta import GatedDelta
from ddtree_jax.layers.layer import FeedForward, Hidden, Layer, Mixer, Mlp
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.family import MtpParts, Raw, require_mtp
from ddtree_jax.targets.qwen3_moe import qwen_experts
from ddtree_jax.targets.target import Target

_RECURRENT = "linear_attention"
_NORM_OFFSET = 1.0  # Its norms store their scale minus 1.


def qwen3_5(raw: Raw, scope: Scope) -> Target:
    config, stack = _parse(raw)
    scope.skip("mtp.", "model.visual.")
    split = {"recurrent heads": config.linear_num_value_heads}
    if _has_experts(config):
        split["expert columns"] = config.moe_intermediate_size
    return assemble(
        scope,
        stack,
        functools.partial(_layer, config, stack),
        tied=raw.get("tie_word_embeddings", config.tie_word_embeddings),
        split=split,
        repeated={"recurrent key heads": config.linear_num_key_heads},
        norm_offset=_NORM_OFFSET,
    )


def mtp(raw: Raw, scope: Scope) -> MtpParts:
    text, (config, stack), at = raw.get("text_config", raw), _parse(raw), scope / "mtp"
    if text.get("mtp_use_dedicated_embeddings"):
        raise ValueError("an MTP head with mtp_use_dedicated_embeddings is not supported")
    require_mtp(text, "mtp_num_hidden_layers", at, "fc")
    scope.skip(*(f"mtp.layers.{n}." for n in range(1, text.get("mtp_num_hidden_layers") or 1)))
    hidden = stack.hidden_size

    def norm(name: str) -> RmsNorm:
        return RmsNorm.declare(at / name, hidden, stack.norm_epsilon, _NORM_OFFSET)

    return MtpParts(
        norm("pre_fc_norm_embedding"),
        norm("pre_fc_norm_hidden"),
        Linear.declare(at / "fc", hidden, 2 * hidden),
        _layer(config, dataclasses.replace(stack, layer_types=(FULL,)), at / "layers" / 0, 0),
        norm("norm"),
    )


def _parse(raw: Raw) -> tuple[Any, StackConfig]:
    kind = "qwen3_5_moe_text" if "moe" in raw["model_type"] else "qwen3_5_text"
    config = with_defaults(raw.get("text_config", raw), kind)
    stack = parse_stack(config, config.layer_types, partial_rope=True)
    check_layer_types(stack, FULL, _RECURRENT)
    return config, stack


def _has_experts(config: Any) -> bool:
    return "moe" in config.model_type


def _layer(config: Any, stack: StackConfig, at: Scope, index: int) -> Layer:
    mixer, mlp = _mixer(config, stack, at, index), _mlp(config, stack, at / "mlp")
    return Layer.declare(at, stack, mixer, mlp, _NORM_OFFSET)


def _mixer(config: Any, stack: StackConfig, at: Scope, index: int) -> Mixer:
    if stack.layer_types[index] == FULL:
        return Attention.declare(
            at / "self_attn",
            stack,
            index,
            head_norms=True,
            input_bias=config.attention_bias,
            output_bias=config.attention_bias,
            gated=True,
            norm_offset=_NORM_OFFSET,
        )
    return GatedDelta.declare(
        at / "linear_attn",
        stack.hidden_size,
        keys=(config.linear_num_key_heads, config.linear_key_head_dim),
        values=(config.linear_num_value_heads, config.linear_value_head_dim),
        taps=config.linear_conv_kernel_dim,
        epsilon=stack.norm_epsilon,
    )


def _mlp(config: Any, stack: StackConfig, at: Scope) -> FeedForward:
    hidden = stack.hidden_size
    if not _has_experts(config):
        return Mlp.declare(at, hidden, stack.mlp_size)
    sizes = (config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok)
    experts = qwen_experts(at, hidden, *sizes, normalise=True)
    if not config.shared_expert_intermediate_size:
        return experts
    shared = Mlp.declare(at / "shared_expert", hidden, config.shared_expert_intermediate_size)
    gate = Linear.declare(at / "shared_expert_gate", 1, hidden)
    return experts.replace(shared=_SharedExpert(shared, gate))


class _SharedExpert(struct.PyTreeNode):
    mlp: Mlp
    gate: Linear

    def __call__(self, x: Hidden, norm: RmsNorm | None, residual: Hidden | None) -> Hidden:
        output = jax.nn.sigmoid(self.gate(x, norm=norm)) * self.mlp(x, norm)
        return output if residual is None else residual + output
