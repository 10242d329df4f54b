"""SmolLM3, in which some layers have no RoPE."""

from ddtree_jax.layers.config import FULL, SLIDING, check_layer_types, parse_stack, with_defaults
from ddtree_jax.layers.layer import Layer
from ddtree_jax.layers.rope import Rope
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.dense import llama_layer
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target


def smollm3(raw: Raw, scope: Scope) -> Target:
    config = with_defaults(raw, understood=["no_rope_layers"])
    has_rope = tuple(map(bool, config.no_rope_layers))  # Despite the key's name, 1 means RoPE.
    stack = parse_stack(config).with_arithmetic(has_rope=has_rope)
    check_layer_types(stack, FULL, SLIDING)
    if len(has_rope) < stack.depth:
        raise ValueError(f"no_rope_layers has {len(has_rope)} entries for {stack.depth} layers")
    no_rope = Rope((0.0,) * len(stack.rope.frequencies))

    def layer(at: Scope, index: int) -> Layer:
        made = llama_layer(at, stack, index, config.attention_bias, config.mlp_bias)
        return made if has_rope[index] else made.replace(mixer=made.mixer.replace(rope=no_rope))

    return assemble(scope, stack, layer, config.tie_word_embeddings)
