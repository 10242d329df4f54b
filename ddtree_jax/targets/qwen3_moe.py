"""Qwen3 MoE."""

from ddtree_jax.layers.config import FULL, SLIDING, parse_stack, with_defaults
from ddtree_jax.layers.experts import Experts, declare_experts
from ddtree_jax.layers.layer import Layer
from ddtree_jax.layers.routing import Router, declare_scorer
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.dense import llama_layer
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target

_NEUTRAL = {"qkv_bias": (False,), "use_qk_norm": (True,), "shared_expert_intermediate_size": (0,)}


def qwen3_moe(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, "qwen3_moe", neutral=_NEUTRAL)
    kind = SLIDING if config.sliding_window else FULL
    stack = parse_stack(config, [kind] * config.num_hidden_layers)

    def layer(at: Scope, index: int) -> Layer:
        dense = llama_layer(at, stack, index, config.attention_bias, head_norms=True)
        skipped = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        if skipped or not config.num_experts:
            return dense
        experts = qwen_experts(
            at / "mlp",
            stack.hidden_size,
            config.moe_intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            config.norm_topk_prob,
        )
        return dense.replace(mlp=experts)

    split = {"expert columns": config.moe_intermediate_size}
    return assemble(scope, stack, layer, config.tie_word_embeddings, split)


def qwen_experts(
    scope: Scope, hidden: int, size: int, count: int, chosen: int, normalise: bool
) -> Experts:
    router = Router(declare_scorer(scope / "gate", count, hidden), chosen, normalise)
    return Experts.of(scope, router, declare_experts(scope / "experts", hidden, size, count))
