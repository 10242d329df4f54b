"""The round: draft, build, verify, commit. Pure functions over a batch of rows."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ddtree_jax.decode.choices import Allowed, choices_after
from ddtree_jax.decode.logprobs import Scored
from ddtree_jax.decode.sizing import best_first
from ddtree_jax.decode.state import Sequences, State, Status
from ddtree_jax.drafters import Anchors, Committed, Drafter
from ddtree_jax.errors import InputError
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.ops.attention.mask import TreeMask, pack_bits
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.mesh import row_groups
from ddtree_jax.targets.target import Forward, Target
from ddtree_jax.tree import Draft, Shape, Tree, accepted_path
from ddtree_jax.tree.draft import each_row, recent
from ddtree_jax.tree.rules import broken_rule, malformation

Arrays = TypeVar("Arrays")


class Verdict(NamedTuple):
    """The result of verifying each row's tree.

    Attributes:
        choice: The target's token after each node; -1 where no allowed one has a finite logit.
        path: The accepted nodes, from the root down.
        forward: What the caches need of each node.
        scored: The choices along the path, if some row wants log-probabilities.
    """

    choice: Int[Array, "rows nodes"]
    path: AcceptedPath
    forward: Forward
    scored: Scored | None = None


def decode_round(
    target: Target, drafter: Drafter | None, state: State, shape: Shape | None
) -> State:
    """One round. With no drafter, no shape or a budget of 0, it is a step of plain decoding."""
    if drafter is None or shape is None or shape.budget == 0:
        tree = jax.vmap(Tree.root_only)(state.sequences.root)
    else:
        _, tree = propose(target, drafter, state, shape)
    forward = run_target(target, state, tree, lay_out(target, state, tree))
    return commit(target, drafter, state, tree, judge(target, state, tree, forward, None))


def propose(target: Target, drafter: Drafter, state: State, shape: Shape) -> tuple[Draft, Tree]:
    """Drafts and builds trees, whose nodes are then in the order that `lay_out` needs."""
    drafts = draft(target, drafter, state, slots=shape.budget)
    trees = build(shape, drafts)

    def in_order(tree: Tree, root: Array) -> Tree:
        # A malformed tree stays as it is, so that `commit` can name its fault.
        is_sound = broken_rule(tree, root, target.config.vocab_size) < 0
        ordered = best_first(tree, by_score=state.sizing is not None)
        kept: Tree = jax.tree.map(lambda new, old: jnp.where(is_sound, new, old), ordered, tree)
        return kept

    return drafts, trees if shape.nested else _settled(jax.vmap(in_order)(trees, drafts.root))


def draft(target: Target, drafter: Drafter, state: State, slots: int | None = None) -> Draft:
    """Each row's guesses at the `slots` tokens after its root, or at as many as the drafter has."""
    sequences, slots = state.sequences, min(slots or drafter.depth, drafter.depth)
    position = _live_length(sequences)[:, None]
    place = (sequences.root[:, None], position, jnp.zeros_like(position))
    anchors = Anchors(*place, slots, state.sampling.noise, sequences.generated[:, None])
    context = jax.vmap(recent)(sequences.tokens, sequences.length)
    blank = Draft.blank(context, sequences.generated, slots, state.sampling.noise)
    # Stopping early needs a while loop, in which an accelerator waits for the host at every turn.
    if state.sizing and not target.backend.has_free_tokens:
        floor = state.sizing.floor(sequences.running, row_groups(target.mesh, state.rows))
        anchors, blank = anchors.replace(floor=floor[:, None]), blank.replace(floor=floor)
    with jax.named_scope("draft"):
        return drafter.propose(target, state.drafter_cache, anchors, blank)


def build(shape: Shape, drafts: Draft) -> Tree:
    """Grows each row's tree."""

    def one_row(draft: Draft) -> Tree:
        tree = shape(draft)
        if rule := malformation(tree, shape.budget):
            raise InputError(impossible(shape.name, rule))
        return tree

    with jax.named_scope("build"):
        return _settled(each_row(one_row, drafts))


def _settled(arrays: Arrays) -> Arrays:
    """Stops XLA from fusing the arrays into each consumer, which would compute them again."""
    settled: Arrays = lax.optimization_barrier(arrays)
    return settled


def impossible(shape: str, rule: str) -> str:
    return f"the shape {shape} returned an impossible tree: {rule}"


def verify(target: Target, state: State, tree: Tree, allowed: Allowed | None = None) -> Verdict:
    """Runs the target once on all nodes, and follows its choices down each tree."""
    return judge(target, state, tree, run_target(target, state, tree), allowed)


def lay_out(target: Target, state: State, tree: Tree) -> Flat:
    """Chooses the leading nodes of each tree that the forward pass takes, and lays them flat."""
    running, (rows, width) = state.sequences.running, tree.token.shape
    if state.sizing:
        with jax.named_scope("size"):
            counts = state.sizing.counts(tree, running, row_groups(target.mesh, rows))
        return flat_tokens(target, counts, width, state.sizing.tokens)
    counts = jnp.where(tree.valid & running[:, None], jnp.arange(1, width + 1), 0).max(1)
    return flat_tokens(target, counts, width, None)


def flat_tokens(target: Target, counts: Int[Array, " rows"], width: int, most: int | None) -> Flat:
    """The layout for rows of `counts` nodes, with at most `most` tokens in each group of rows."""
    rows, skips = len(counts), target.backend.skips_padding
    groups = row_groups(target.mesh, rows)
    tokens = min(most or rows * width, rows // groups * width)
    if groups * tokens == rows * width and not skips:  # Nothing is gained by moving any node.
        groups, tokens = rows, width
    return _settled(Flat.of(counts, width, groups, tokens).replace(finite=not skips))


def run_target(target: Target, state: State, tree: Tree, flat: Flat | None = None) -> Forward:
    """Runs the target on the tree's nodes. A grammar's masks can be made meanwhile."""
    mask = block_mask(_live_length(state.sequences), tree.depth, jax.vmap(Tree.ancestors)(tree))
    with jax.named_scope("verify"):
        mask = _settled(mask).replace(flat=flat, depth=tree.max_depth)
        return target(tree.token, state.cache, mask)


def verified_part(tree: Tree, forward: Forward) -> Tree:
    """Each row's tree, in which the nodes that the forward pass left out are padding."""
    return jax.vmap(Tree.first)(tree, forward.flat.counts) if forward.flat else tree


def judge(
    target: Target, state: State, tree: Tree, forward: Forward, allowed: Allowed | None
) -> Verdict:
    tree, hidden = verified_part(tree, forward), forward.outputs[-1]
    with jax.named_scope("sample"):
        choices = choices_after(target, state, tree, hidden, forward.flat, allowed)
    choice, scored = _settled(choices)
    nodes, count = _settled(jax.vmap(accepted_path)(tree, choice))
    path = AcceptedPath(nodes, count, state.sequences.length)
    return Verdict(choice, path, forward, jax.tree.map(path.gather, scored))


def commit(
    target: Target, drafter: Drafter | None, state: State, tree: Tree, verdict: Verdict
) -> State:
    """Appends the target's choices along each accepted path, up to a stop or the limit."""
    before = _end_if_impossible(state.sequences, tree, target.config.vocab_size)
    offered = jnp.where(before.running, verdict.path.count, 0)
    after = append(before, verdict.path.gather(verdict.choice), offered)
    count = _settled(after.length - before.length)
    after = _with_round(after, count, verified_part(tree, verdict.forward))
    scores = state.scores.with_tokens(verdict.scored, before.length + 1, count)
    state = state.replace(sequences=after, scores=scores)
    if state.sizing and (flat := verdict.forward.flat):
        groups = row_groups(target.mesh, state.rows)
        outcome = (tree, flat.counts, verdict.choice, verdict.path.nodes, after.running)
        state = state.replace(sizing=state.sizing.after(*outcome, groups))
    with jax.named_scope("commit"):
        return keep(target, drafter, state, verdict.forward, verdict.path.replace(count=count))


def _with_round(sequences: Sequences, count: Int[Array, " rows"], tree: Tree) -> Sequences:
    """Records a round in each row to which it added `count` tokens, unless that is none."""
    first = jnp.zeros_like(count)[:, None]
    entry = AcceptedPath(first, jnp.minimum(count, 1), sequences.round_count)
    return sequences.replace(
        rounds=entry.write(sequences.rounds, count[:, None]),
        predicted=entry.write(sequences.predicted, jax.vmap(Tree.predicted_length)(tree)[:, None]),
        verified=entry.write(sequences.verified, tree.valid.sum(1, keepdims=True) - 1),
        round_count=sequences.round_count + entry.count,
    )


def _end_if_impossible(sequences: Sequences, tree: Tree, vocab: int) -> Sequences:
    """Ends each row whose tree is malformed, since it would silently give wrong tokens."""
    rule = jax.vmap(broken_rule, (0, 0, None))(tree, sequences.root, vocab)
    ends = sequences.running & (rule >= 0)
    return sequences.replace(status=jnp.where(ends, Status.IMPOSSIBLE + rule, sequences.status))


def _live_length(sequences: Sequences) -> Int[Array, " rows"]:
    """The length of each row, or 0 if it has ended, so that attention skips it."""
    return jnp.where(sequences.running, sequences.length, 0)


def block_mask(
    length: Int[Array, " rows"],
    depth: Int[Array, "rows nodes"],
    visible: Bool[Array, "rows nodes nodes"],
) -> TreeMask:
    """The attention mask of one block a row, which sees the row's first `length` tokens."""
    end = length[:, None]
    return TreeMask(jnp.zeros_like(end), end, (end + depth)[:, None], pack_bits(visible)[:, None])


def keep(
    target: Target, drafter: Drafter | None, state: State, forward: Forward, path: AcceptedPath
) -> State:
    """Adds a path's nodes to the caches, once the sequences hold the token after them."""
    path = path.replace(flat=forward.flat)
    state = state.replace(cache=target.commit(state.cache, forward, path))
    if drafter is not None:
        places = path.start[:, None] + jnp.arange(path.nodes.shape[1] + 1)
        text = jnp.take_along_axis(state.sequences.tokens, places, axis=1, mode="clip")
        features = path.gather_tokens(forward.features(drafter.config.feature_layers))
        tokens, following = text[:, :-1], text[:, 1:]
        committed = Committed(tokens, features, path.start, path.count, 0 * tokens, following)
        if forward.flat:
            most = forward.flat.source.size // row_groups(target.mesh, state.rows)
            committed = committed.replace(
                flat=flat_tokens(target, path.count, tokens.shape[1], most)
            )
        state = state.replace(drafter_cache=drafter.commit(target, state.drafter_cache, committed))
    if state.features is not None:
        features = forward.features(state.kept_layers)
        state = state.replace(features=state.features.commit(features, path))
    return state


def append(
    sequences: Sequences, tokens: Int[Array, "rows path"], offered: Int[Array, " rows"]
) -> Sequences:
    """Takes the first `offered` tokens of each row, or fewer if the answer ends among them."""
    taken = jnp.arange(1, tokens.shape[1] + 1)
    room = (sequences.limit - sequences.generated)[:, None]
    is_stop = (tokens[..., None] == sequences.stop_ids[:, None]).any(-1)
    status = jnp.select(
        [tokens < 0, is_stop, taken >= room],
        [Status.NOT_FINITE, Status.STOP, Status.LENGTH],
        Status.RUNNING,
    )
    last = jnp.argmax((status != Status.RUNNING) | (taken >= offered[:, None]), axis=1)
    status = jnp.take_along_axis(status, last[:, None], axis=1)[:, 0]
    count = jnp.where(offered > 0, last + (status != Status.NOT_FINITE), 0)
    return sequences.replace(
        tokens=AcceptedPath(tokens, count, sequences.length + 1).write(sequences.tokens, tokens),
        length=sequences.length + count,
        status=jnp.where(offered > 0, status, sequences.status),
    )
