"""A family of targets of one's own: Arcee, which is Llama with a squared ReLU and no gate.

Or use it: ddtree generate "Hello" --target ID --target-kind examples/family.py:arcee
"""

from pathlib import Path

import jax

import ddtree_jax as dd
from ddtree_jax.layers import Attention, Layer, Linear, Mlp, Projections, Scope
from ddtree_jax.targets import Target, assemble, parse_stack, with_defaults


def arcee(raw: dict, scope: Scope) -> Target:
    config = with_defaults(raw, neutral={"hidden_act": ("relu2",)})
    stack = parse_stack(config)

    def layer(at: Scope, index: int) -> Layer:
        hidden, size = stack.hidden_size, stack.mlp_size
        up = Linear.declare(at / "mlp.up_proj", size, hidden, split=0)
        down = Linear.declare(at / "mlp.down_proj", hidden, size, split=1)
        mlp = Mlp(Projections.of(up), down, activation=squared_relu)
        return Layer.declare(at, stack, Attention.declare(at / "self_attn", stack, index), mlp)

    return assemble(scope, stack, layer, tied=config.tie_word_embeddings)


def squared_relu(x: jax.Array) -> jax.Array:
    return jax.nn.relu(x) ** 2


if __name__ == "__main__":
    tiny = Path(__file__).parents[1] / "tests/fixtures/own-family"  # It has random weights.
    target = dd.load_target(tiny, kind=arcee)
    [reply] = dd.generate(target, dd.load_drafter("lookup", target), [[1, 2, 3]], max_new_tokens=20)
    print(reply.token_ids)
