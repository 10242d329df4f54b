"""The functions that an engine compiles. Each attaches the pool of pages to a batch, and runs.

Under a grammar, `decode_round` is split into `propose`, `forward` and `settle`, so that the host
can build the tree after the first and compute the masks during the second.
"""

from typing import NamedTuple

import jax
from jaxtyping import Array, Int

from ddtree_jax.decode import loop
from ddtree_jax.decode import round as stage
from ddtree_jax.decode.choices import Allowed
from ddtree_jax.decode.pool import Batch, Outcome, Pool, attach, detach
from ddtree_jax.drafters import Drafter
from ddtree_jax.ops.backend import Backend
from ddtree_jax.ops.mesh import DATA, constrain
from ddtree_jax.targets.target import Forward, Target
from ddtree_jax.tree import Draft, Shape, Tree
from ddtree_jax.tree.draft import each_row, scored_logits
from ddtree_jax.tree.rules import broken_rule

# In a prefill of several prompts, the rectangle that attention and the drafter may fill is this
# many times the tokens of the forward pass.
_RECTANGLE = 4


def chunk_width(backend: Backend, prompts: int) -> int:
    """The most tokens of one prompt in a forward pass of a prefill that has rows for `prompts`."""
    return min(_RECTANGLE * backend.chunk_size // prompts, backend.chunk_size)


def prefill(
    target: Target,
    drafter: Drafter | None,
    pool: Pool,
    batch: Batch,
    max_chunks: Array,
    allowed: Allowed,
) -> tuple[Pool, Outcome]:
    state = attach(target, drafter, pool, batch)
    prompts = state.rows // target.mesh.shape[DATA]
    # Short chunks are like trees, and a library's attention would copy every row's context.
    model = target.for_prefill if prompts == 1 else target
    sizes = (chunk_width(target.backend, prompts), target.backend.chunk_size)
    state = loop.prefill_flat(model, drafter, state, max_chunks, *sizes, allowed)
    return detach(target, pool, batch, state)


def rounds(
    target: Target,
    drafter: Drafter | None,
    pool: Pool,
    batch: Batch,
    shape: Shape | None,
    max_rounds: Array,
    min_running: Array,
) -> tuple[Pool, Outcome]:
    state = attach(target, drafter, pool, batch)
    is_interrupted = target.backend.is_interrupted
    state = loop.rounds(target, drafter, state, shape, max_rounds, min_running, is_interrupted)
    return detach(target, pool, batch, state)


class Proposal(NamedTuple):
    """The shape's own trees, the drafts as a grammar's search reads them, and any broken rules."""

    tree: Tree
    drafts: Draft
    broken: Int[Array, " rows"]


def propose(target: Target, drafter: Drafter, pool: Pool, batch: Batch, shape: Shape) -> Proposal:
    def scores(draft: Draft) -> Array:
        return jax.nn.log_softmax(scored_logits(draft, shape.scoring))

    drafts, tree = stage.propose(target, drafter, attach(target, drafter, pool, batch), shape)
    broken = jax.vmap(broken_rule, (0, 0, None))(tree, drafts.root, target.config.vocab_size)
    searched = drafts.replace(logits=each_row(scores, drafts), noise=None, weights=None)
    return Proposal(*jax.tree.map(lambda x: constrain(x, target.mesh), (tree, searched, broken)))


def forward(
    target: Target, drafter: Drafter | None, pool: Pool, batch: Batch, tree: Tree
) -> Forward:
    state = attach(target, drafter, pool, batch)
    return stage.run_target(target, state, tree, stage.lay_out(target, state, tree))


def settle(
    target: Target,
    drafter: Drafter | None,
    pool: Pool,
    batch: Batch,
    tree: Tree,
    forward: Forward,
    allowed: Allowed,
) -> tuple[Pool, tuple[Outcome, Tree, Int[Array, "rows path"]]]:
    """Ends the round, and also gives the trees that it verified and their accepted nodes."""
    state = attach(target, drafter, pool, batch)
    verdict = stage.judge(target, state, tree, forward, allowed)
    pool, outcome = detach(target, pool, batch, stage.commit(target, drafter, state, tree, verdict))
    seen = (outcome, stage.verified_part(tree, forward), verdict.path.nodes)
    return pool, jax.tree.map(lambda x: constrain(x, target.mesh), seen)
