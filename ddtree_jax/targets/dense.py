"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from ddtree_jax.layers.attention import Attention, llama_layer, qwen3_layer
from ddtree_jax.layers.config import (
    FULL,
    SLIDING,
    check_layer_types,
    parse_stack,
    with_defaults,
)
from ddtree_jax.layers.layer import Layer, Mlp
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.target import Target


def llama(raw: Mapping[str, Any], scope: Scope) -> Target:
    config = with_defaults(raw, "llama")
    stack = parse_stack(config, [FULL] * config.num_hidden_layers)

    def layer(at: Scope, index: int) -> Layer:
        return llama_layer(at, stack, index, config.attention_bias, config.mlp_bias)

    return assemble(scope, stack, layer, config.tie_word_embeddings)


def mistral(raw: Mapping[str, Any], scope: Scope) -> Target:
    # transformers reads a Mistral config with `layer_types` as one of its Ministral family.
    config = with_defaults(raw, "ministral" if "layer_types" in raw else raw["model_type"])
    every_layer = [SLIDING if config.sliding_window else FULL] * config.num_hidden_layers
    stack = parse_stack(config, getattr(config, "layer_types", None) or every_layer)
    check_layer_types(stack, FULL, SLIDING)
    return assemble(
        scope, stack, lambda at, index: llama_layer(at, stack, index), config.tie_word_embeddings
    )


def qwen2(raw: Mapping[str, Any], scope: Scope) -> Target:
    config = with_defaults(raw, "qwen2")
    stack = parse_stack(config, config.layer_types)
    check_layer_types(stack, FULL, SLIDING)

    def layer(at: Scope, index: int) -> Layer:
        attention = Attention.declare(
            at / "self_attn", stack, index, head_norms=False, input_bias=True, output_bias=False
        )
        mlp = Mlp.declare(at / "mlp", stack.hidden_size, stack.mlp_size)
        return Layer.declare(at, stack, attention, mlp)

    return assemble(scope, stack, layer, config.tie_word_embeddings)


def qwen3(raw: Mapping[str, Any], scope: Scope) -> Target:
    config = with_defaults(raw, "qwen3")
    stack = parse_stack(config, config.layer_types)
    check_layer_types(stack, FULL, SLIDING)

    def layer(at: Scope, index: int) -> Layer:
        return qwen3_layer(at, stack, index, config.attention_bias)

    return assemble(scope, stack, layer, config.tie_word_embeddings)
