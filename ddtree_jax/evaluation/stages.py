"""Times each stage of a round on this machine."""

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddtree_jax.decode import round as stage
from ddtree_jax.decode.loop import prefill
from ddtree_jax.decode.state import State, place
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import prepare_shape, uses_shortlist
from ddtree_jax.engine.batches import new_state
from ddtree_jax.engine.models import resolve_attention
from ddtree_jax.engine.request import Request
from ddtree_jax.progress import progress
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Draft, Shape, Tree

_REPEATS = 7


class StageSeconds(NamedTuple):
    """The median seconds of each stage of a round.

    Each stage is compiled separately here, so their sum is a little more than a real round takes.
    """

    draft: float
    build: float
    verify: float
    commit: float


_prefill = jax.jit(prefill, donate_argnames="state")
_build = jax.jit(stage.build)
_verify = jax.jit(stage.verify)


@functools.partial(jax.jit, static_argnames=("slots", "whole"))
def _draft(target: Target, drafter: Drafter, state: State, slots: int, whole: bool) -> Draft:
    """Drafts, and returns the draft's weights only if `whole`.

    A jitted function copies the weights that it returns. A real round does not, so timings omit
    them.
    """
    drafts = stage.draft(target, drafter, state, slots)
    return drafts if whole else drafts.replace(weights=None)


@functools.partial(jax.jit, donate_argnames="state")
def _commit(
    target: Target, drafter: Drafter | None, tree: Tree, verdict: stage.Verdict, state: State
) -> State:
    """Does the work of a commit, but stays at the same root so that it can be repeated."""
    committed = stage.commit(target, drafter, state, tree, verdict)
    return place(target, committed.replace(sequences=state.sequences))


def time_stages(
    target: Target,
    methods: Sequence[tuple[Drafter, Shape] | None],
    requests: Sequence[Request],
    attention: str = "auto",
) -> list[StageSeconds]:
    """Times a round of each method, or of plain decoding for None, after the `requests`' prompts.

    Methods share the programs that they can. All programs take turns, so that a drift in the
    machine's speed falls on each alike.
    """
    widest = max(filter(None, methods), key=lambda method: method[1].size, default=(None, None))
    target = target.replace(attention=resolve_attention(attention, target, *widest))
    states: dict[int, State] = {}
    programs: dict[Hashable, Callable[[], Any]] = {}
    results: dict[Hashable, Any] = {}

    def add(key: Hashable, program: Callable[[], Any]) -> Any:
        if key not in programs:
            programs[key], results[key] = program, program()
        return results[key]

    def keys_of(number: int, method: tuple[Drafter, Shape] | None) -> tuple[Hashable, ...]:
        drafter, shape = prepare_shape(target, *method) if method else (None, None)
        own = id(method and method[0])
        if own not in states:
            states[own] = _prefill(target, drafter, new_state(target, drafter, requests))

        def verify() -> tuple[Tree, stage.Verdict]:
            return tree, _verify(target, states[own].replace(drafter_cache=()), tree)

        def commit() -> Any:
            states[own] = _commit(target, drafter, *verdict, states[own])
            return states[own].sequences.length + 0

        draft_key = build_key = None
        if drafter is None or shape is None or shape.size == 0:
            tree = jax.vmap(Tree.root_only)(jnp.asarray(states[own].sequences.root))
        else:
            slots = min(shape.size, drafter.depth)
            draft_key, build_key = ("draft", own, uses_shortlist(shape), slots), ("build", number)
            add(draft_key, lambda: _draft(target, drafter, states[own], slots, whole=False))
            drafts = _draft(target, drafter, states[own], slots, whole=True)
            tree = add(build_key, lambda: _build(shape, drafts))
        size = (tree.token.shape[1], tree.max_depth)
        verdict = add(("verify", size), verify)
        add(("commit", own, size), commit)
        return draft_key, build_key, ("verify", size), ("commit", own, size)

    keys = []
    timings: dict[Hashable, list[float]] = {None: [0.0]}
    with progress("Timing rounds", len(methods) + _REPEATS) as show:
        for number, method in enumerate(methods):
            show(number, "compiling")
            keys.append(keys_of(number, method))
        for repeat in range(_REPEATS):
            show(len(methods) + repeat, "running")
            for key, program in programs.items():
                jax.block_until_ready((results, states))
                started = time.perf_counter()
                jax.block_until_ready(program())
                timings.setdefault(key, []).append(time.perf_counter() - started)
    return [StageSeconds(*(statistics.median(timings[key]) for key in each)) for each in keys]


def midway(prompt_ids: Sequence[int], token_ids: Sequence[int], **settings: Any) -> Request:
    """A request whose prompt ends halfway through an answer, and that no stop token ends.

    A finished sequence attends to no context, so its rounds would be too quick.
    """
    half = len(token_ids) // 2
    prompt = [*prompt_ids, *token_ids[:half]]
    return Request(prompt, max_new_tokens=max(2, len(token_ids) - half), stop_ids=(), **settings)
