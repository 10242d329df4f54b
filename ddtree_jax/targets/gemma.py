"""The text models of Gemma 3 (arXiv 2503.19786) and of Gemma 4, dense and with experts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from ddtree_jax.files.storage import digest
from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import (
    FULL,
    SLIDING,
    StackConfig,
    check_layer_types,
    parse_stack,
    require_set,
    with_defaults,
)
from ddtree_jax.layers.experts import Experts, declare_experts
from ddtree_jax.layers.gemma import (
    MlpBesideExperts,
    NormedValueAttention,
    SandwichLayer,
    ScaledRouter,
    geglu,
)
from ddtree_jax.layers.layer import Layer, Mlp
from ddtree_jax.layers.linear import Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.routing import declare_scorer
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target

_OTHER_MODALITIES = (
    *("vision_tower.", "multi_modal_projector.", "audio_tower."),
    *("embed_vision.", "embed_audio.", "vision_embedder."),
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "hidden_act": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (False, "vision"),  # The second is only among an image's tokens.
}
_UNDERSTOOD = ("final_logit_softcapping", "cache_implementation")
_BY_LAYER = {"head_dim", "num_key_value_heads"}


def gemma3(raw: Raw, scope: Scope) -> Target:
    own = ("query_pre_attn_scalar", "rope_local_base_freq", "sliding_window_pattern")
    text = raw.get("text_config", raw)
    config = with_defaults(text, "gemma3_text", neutral=_NEUTRAL, understood=(*_UNDERSTOOD, *own))
    stacks, scale = _stacks(config, {}), config.query_pre_attn_scalar**-0.5

    def layer(at: Scope, index: int) -> Layer:
        attention = _attention(Attention, at, config, stacks[index], index, norm_offset=1.0)
        return _layer(at, stacks[index], attention.replace(scale=scale), norm_offset=1.0)

    return _assemble(raw, scope, config, stacks, layer, 1.0, score_scale=f"{scale:.6g}")


def gemma4(raw: Raw, scope: Scope) -> Target:
    config = _gemma4_config(raw)
    by_layer = getattr(config, "per_layer_config", None) or {}
    stacks = _stacks(config, {int(index): own for index, own in by_layer.items()})

    def layer(at: Scope, index: int) -> Layer:
        attention = _attention(NormedValueAttention, at, config, stacks[index], index)
        if config.attention_k_eq_v and config.layer_types[index] == FULL:
            query, key, _ = attention.projections.parts
            attention = attention.replace(projections=Projections.of(query, key))
        dense = _layer(at, stacks[index], attention.replace(scale=1.0))
        mlp = _beside_experts(at, config, dense.mlp) if config.enable_moe_block else dense.mlp
        return dense.replace(mlp=mlp, scale=at.tensor("layer_scalar", 1, fill=1.0))

    return _assemble(raw, scope, config, stacks, layer, 0.0, chosen=config.top_k_experts)


def _gemma4_config(raw: Raw) -> Any:
    text, is_unified = raw.get("text_config", raw), "unified" in raw["model_type"]
    neutral = _NEUTRAL | {"num_kv_shared_layers": (0,), "hidden_size_per_layer_input": (0,)}
    neutral["expert_intermediate_size"] = (text.get("moe_intermediate_size"),)
    own = ("per_layer_config", "global_head_dim", "num_global_key_value_heads")
    # The features that a unified model lacks, with the values that turn them off in a plain one.
    lacking = {"enable_moe_block": False, "top_k_experts": None, "hidden_size_per_layer_input": 0}
    if is_unified:
        neutral |= {key: (value,) for key, value in lacking.items()}
    kind = "gemma4_unified_text" if is_unified else "gemma4_text"
    config = with_defaults(text, kind, neutral=neutral, understood=(*_UNDERSTOOD, *own))
    config = SimpleNamespace(**vars(config) | (lacking if is_unified else {}))
    if config.hidden_size_per_layer_input:
        raise ValueError("it leaves out hidden_size_per_layer_input, and only 0 is supported")
    if config.enable_moe_block:
        require_set(config, "num_experts", "top_k_experts", "moe_intermediate_size")
    return config


def _stacks(config: Any, by_layer: Mapping[int, Mapping[str, Any]]) -> list[StackConfig]:
    """A config for each layer, with that layer's own heads and RoPE."""

    def of_layer(index: int, kind: str) -> StackConfig:
        own = by_layer.get(index, {})
        if others := sorted(set(own) - _BY_LAYER):
            raise ValueError(f"per_layer_config sets {others[0]}, which cannot differ by layer")
        seen = {**vars(config), **own, "rope_parameters": config.rope_parameters[kind]}
        return parse_stack(SimpleNamespace(**seen), config.layer_types)

    stacks = [of_layer(*layer) for layer in enumerate(config.layer_types)]
    check_layer_types(stacks[0], FULL, SLIDING)
    return stacks


def _attention(
    kind: type[Attention], at: Scope, config: Any, stack: StackConfig, index: int, **more: Any
) -> Attention:
    biases = {"input_bias": config.attention_bias, "output_bias": config.attention_bias}
    return kind.declare(at / "self_attn", stack, index, head_norms=True, **biases, **more)


def _layer(
    at: Scope, stack: StackConfig, attention: Attention, norm_offset: float = 0.0
) -> SandwichLayer:
    def norm(name: str) -> RmsNorm:
        scope = at / f"{name}_layernorm"
        return RmsNorm.declare(scope, stack.hidden_size, stack.norm_epsilon, norm_offset)

    mlp = Mlp.declare(at / "mlp", stack.hidden_size, stack.mlp_size).replace(activation=geglu)
    return SandwichLayer(
        norm("input"),
        attention,
        norm("pre_feedforward"),
        mlp,
        at.mesh,
        after_mixer=norm("post_attention"),
        after_mlp=norm("post_feedforward"),
    )


def _beside_experts(at: Scope, config: Any, mlp: Any) -> MlpBesideExperts:
    hidden, count, epsilon = config.hidden_size, config.num_experts, config.rms_norm_eps
    norm = functools.partial(RmsNorm.declare, channels=hidden, epsilon=epsilon)
    router = ScaledRouter(
        declare_scorer(at / "router.proj", count, hidden),
        config.top_k_experts,
        normalise=True,
        norm=RmsNorm(at.tensor("router.scale", hidden, fill=1.0), epsilon),
        expert_scales=at.tensor("router.per_expert_scale", count, fill=1.0),
    )
    experts = declare_experts(at / "experts", hidden, config.moe_intermediate_size, count)
    return MlpBesideExperts(
        mlp,
        norm(at / "post_feedforward_layernorm_1"),
        norm(at / "pre_feedforward_layernorm_2"),
        Experts.of(at, router, experts.replace(activation=geglu)),
        norm(at / "post_feedforward_layernorm_2"),
    )


def _assemble(
    raw: Raw,
    scope: Scope,
    config: Any,
    stacks: list[StackConfig],
    layer: Callable[[Scope, int], Layer],
    norm_offset: float,
    **arithmetic: Any,
) -> Target:
    scope.skip(*_OTHER_MODALITIES, *(f"model.{prefix}" for prefix in _OTHER_MODALITIES))
    cap = float(config.final_logit_softcapping) if config.final_logit_softcapping else None
    ropes = digest([stack.identity()["rope"] for stack in stacks])
    stack = dataclasses.replace(stacks[0], context_length=max(s.context_length for s in stacks))
    has_experts = getattr(config, "enable_moe_block", False)
    target = assemble(
        scope,
        stack.with_arithmetic(rope=ropes, logit_cap=cap, **arithmetic),
        layer,
        tied=raw.get("tie_word_embeddings", config.tie_word_embeddings),
        split={"expert columns": config.moe_intermediate_size} if has_experts else None,
        repeated={f"KV heads in layer {index}": s.kv_heads for index, s in enumerate(stacks)},
        norm_offset=norm_offset,
    )
    return target.replace(embedding_scale=stack.hidden_size**0.5, logit_cap=cap)
