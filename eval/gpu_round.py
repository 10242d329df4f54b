"""A stage of gpu_check.py: a plain step, a round and its parts, for a Qwen3-8B-shaped target.

The weights are random, so acceptance means nothing. Each part is a call of its own, and so pays
a dispatch that it would not pay inside the loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gpu.models import QWEN3_8B, drafter_for
from gpu_shapes import DTYPE, emit

from ddtree_jax.decode.loop import run
from ddtree_jax.decode.round import build, commit, draft, verify
from ddtree_jax.decode.state import State, Status
from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.request import Request
from ddtree_jax.engine.rows import new_state
from ddtree_jax.layers.skeleton import Scope, Tensor
from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.pallas import resolve_implementation
from ddtree_jax.pallas.cards import KERNELS, current_card
from ddtree_jax.targets.families import declare_target
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import BestFirst, accepted_path

TINY = QWEN3_8B | {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: int, scale: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)


def random_models(config: dict[str, Any], attention: str) -> tuple[Target, Drafter]:
    """Made on the device: drawing eight billion numbers on the host would take minutes."""

    def fill(tensor: Tensor) -> jax.Array:
        if tensor.fill is not None:
            return jnp.full(tensor.shape, jnp.asarray(tensor.fill), DTYPE)
        return _normal(len(tensor.name), tensor.shape[-1] ** -0.5, tensor.shape, DTYPE)

    scope = Scope(make_mesh())
    target = declare_target(config, scope).replace(attention=attention)
    return jax.tree.map(fill, (target, drafter_for(config, scope)))


def midway(target: Target, drafter: Drafter, context: int) -> State:
    """One row that has read `context` tokens, without the cost of a prefill."""
    state = new_state(target, drafter, [Request([1] * context, max_new_tokens=context)])
    caches = (state.cache, state.drafter_cache)
    cache, drafted = jax.tree.map(lambda x: _normal(0, 1.0, x.shape, x.dtype), caches)
    sequences = state.sequences.replace(
        length=state.sequences.length + context,
        status=jnp.full_like(state.sequences.status, Status.RUNNING),
    )
    return state.replace(sequences=sequences, cache=cache, drafter_cache=drafted)


def main() -> None:
    card = current_card()
    config, budget, context, rounds = (QWEN3_8B, 63, 8192, 8) if card else (TINY, 3, 16, 1)
    kernel = "sm100" if card and card.major in KERNELS["sm100"] else "sm120"
    heads = [(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])]
    attention = resolve_implementation(kernel, heads=heads, nodes=budget + 1, dtype=DTYPE)
    target, drafter = random_models(config, attention)
    state, shape = midway(target, drafter, context), BestFirst(budget=budget)
    round_seconds: float | None = None

    def report(name: str, call: Callable[[], Any], repeats: int = 1) -> float | None:
        jax.block_until_ready(call())
        if not state.sequences.running.all():
            raise RuntimeError(f"the row ended during {name!r}, so its time would mean nothing")
        seconds = measure.median_seconds(call, jax.block_until_ready) / repeats if card else None
        share: dict[str, Any] = (
            {"share_of_round": seconds / round_seconds} if seconds and round_seconds else {}
        )
        sizes = {"nodes": 1 if name == "plain step" else budget + 1, "context": context, "rows": 1}
        emit("round", None, name=name, attention=attention, seconds=seconds, **(share | sizes))
        return seconds

    def advancing(step: Callable[[State], State]) -> Callable[[], Any]:
        def call() -> Any:
            nonlocal state
            state = step(state)
            return state.sequences.length

        return call

    loop = jax.jit(functools.partial(run, shape=shape, max_rounds=rounds), donate_argnums=2)
    plain = jax.jit(functools.partial(run, shape=None, max_rounds=rounds), donate_argnums=2)
    round_seconds = report("round", advancing(lambda s: loop(target, drafter, s)), rounds)
    report("plain step", advancing(lambda s: plain(target, None, s)), rounds)

    drafting, building = jax.jit(draft), jax.jit(functools.partial(build, shape))
    verifying, walking = jax.jit(verify), jax.jit(jax.vmap(accepted_path))
    committing = jax.jit(commit, donate_argnums=2)
    drafts = drafting(target, drafter, state)
    tree = building(drafts)
    verdict = verifying(target, state, tree)
    report("draft", lambda: drafting(target, drafter, state))
    report("build", lambda: building(drafts))
    report("verify", lambda: verifying(target, state, tree))
    report("verify's walk", lambda: walking(tree, verdict.choice))
    report("commit", advancing(lambda s: committing(target, drafter, s, tree, verdict)))


if __name__ == "__main__":
    main()
