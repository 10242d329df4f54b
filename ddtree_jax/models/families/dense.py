"""Llama, Qwen2 and Qwen3."""

from collections.abc import Callable, Mapping
from typing import Any

from ddtree_jax.models.config import (
    FULL,
    SLIDING,
    StackConfig,
    check_layer_types,
    parse_stack,
    with_defaults,
)
from ddtree_jax.models.layers import Attention, Layer, Mlp, RmsNorm
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.mesh import check_divides
from ddtree_jax.models.target import Target
from ddtree_jax.models.weights import Scope


def llama(raw: Mapping[str, Any], scope: Scope) -> Target:
    config = with_defaults(raw, "llama")
    stack = parse_stack(config, [FULL] * config.num_hidden_layers)
    bias = config.attention_bias

    def layer(at: Scope, index: int) -> Layer:
        attention = Attention.declare(
            at / "self_attn", stack, index, head_norms=False, input_bias=bias, output_bias=bias
        )
        mlp = Mlp.declare(at / "mlp", stack.hidden_size, stack.mlp_size, config.mlp_bias)
        return Layer.declare(at, stack, attention, mlp)

    return assemble(scope, stack, layer, config.tie_word_embeddings)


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


def qwen3_layer(scope: Scope, stack: StackConfig, index: int, bias: bool) -> Layer:
    """Also the layer of every drafter."""
    attention = Attention.declare(
        scope / "self_attn", stack, index, head_norms=True, input_bias=bias, output_bias=bias
    )
    mlp = Mlp.declare(scope / "mlp", stack.hidden_size, stack.mlp_size)
    return Layer.declare(scope, stack, attention, mlp)


def assemble(
    scope: Scope, stack: StackConfig, layer: Callable[[Scope, int], Layer], tied: bool
) -> Target:
    """Puts the embedding, the final norm and the head around a family's layers."""
    check_divides(scope.mesh, {"heads": stack.heads, "MLP columns": stack.mlp_size}, stack.kv_heads)
    body, size = scope / "model", (stack.vocab_size, stack.hidden_size)
    return Target(
        embedding=Linear.declare(body / "embed_tokens", *size, split=0),
        layers=tuple(layer(body / "layers" / index, index) for index in range(stack.depth)),
        norm=RmsNorm.declare(body / "norm", stack.hidden_size, stack.norm_epsilon),
        head=None if tied else Linear.declare(scope / "lm_head", *size, split=0),
        config=stack,
        mesh=scope.mesh,
    )
