"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import (
    FULL,
    SLIDING,
    StackConfig,
    check_layer_types,
    parse_stack,
    with_defaults,
)
from ddtree_jax.layers.layer import Layer, Mlp
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target


def llama_layer(
    at: Scope,
    stack: StackConfig,
    index: int,
    bias: bool = False,
    mlp_bias: bool = False,
    **changes: bool,
) -> Layer:
    """Declares a Llama layer, which most families vary.

    Args:
        bias: Whether the attention's projections have biases.
        changes: Options of `Attention.declare`, which override `bias`.
    """
    options: dict[str, Any] = {"input_bias": bias, "output_bias": bias} | changes
    attention = Attention.declare(at / "self_attn", stack, index, **options)
    mlp = Mlp.declare(at / "mlp", stack.hidden_size, stack.mlp_size, mlp_bias)
    return Layer.declare(at, stack, attention, mlp)


def _assemble(scope: Scope, config: Any, stack: StackConfig, **options: bool) -> Target:
    """A target in which every layer is a `llama_layer` with these `options`."""
    check_layer_types(stack, FULL, SLIDING)

    def layer(at: Scope, index: int) -> Layer:
        return llama_layer(at, stack, index, **options)

    return assemble(scope, stack, layer, config.tie_word_embeddings)


def llama(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, "llama")
    stack = parse_stack(config, [FULL] * config.num_hidden_layers)
    return _assemble(scope, config, stack, bias=config.attention_bias, mlp_bias=config.mlp_bias)


def mistral(raw: Raw, scope: Scope) -> Target:
    # transformers reads a Mistral config with `layer_types` as one of its Ministral family.
    config = with_defaults(raw, "ministral" if "layer_types" in raw else raw["model_type"])
    every_layer = [SLIDING if config.sliding_window else FULL] * config.num_hidden_layers
    stack = parse_stack(config, getattr(config, "layer_types", None) or every_layer)
    return _assemble(scope, config, stack)


def qwen2(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, "qwen2")
    return _assemble(scope, config, parse_stack(config), input_bias=True)


def qwen3(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, "qwen3")
    stack = parse_stack(config)
    return _assemble(scope, config, stack, bias=config.attention_bias, head_norms=True)
