"""A drafter's own embedding and head, which may cover only some of the target's tokens.

With such a reduced vocabulary, logit `i` is for the token `i + offsets[i]`. Checkpoints call the
offsets `d2t`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ddtree_jax.layers.head import Head
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.mesh import replicate
from ddtree_jax.targets.target import Target

Offsets = Int[Array, " draft_vocab"]

_SAMPLED_ROWS = 1024
_LOGIT_SPREAD = 1.5  # as a standard deviation, which adds about 1.1 to the loss of uniform guesses


def declare_tables(
    scope: Scope, vocab: int, proposed: int, hidden: int, may_borrow: bool = True
) -> dict[str, Any]:
    """Declares the fields `embedding`, `own_head` and `offsets`.

    An embedding or a head of None stands for the target's own.
    """

    def table(name: str, rows: int) -> Linear | None:
        has_it = scope.stored_shape(f"{name}.weight") or rows != vocab or not may_borrow
        return Linear.declare(scope / name, rows, hidden, split=0) if has_it else None

    scope.skip("t2d", "verifier_")  # what speculators keeps only for training
    is_reduced = proposed != vocab or scope.stored_shape("d2t")
    return {
        "embedding": table("embed_tokens", vocab),
        "own_head": table("lm_head", proposed),
        "offsets": scope.tensor("d2t", proposed, fill=0, dtype=jnp.int32) if is_reduced else None,
    }


def token_ids(offsets: Offsets | None) -> Array | None:
    return None if offsets is None else offsets + jnp.arange(len(offsets))


def frequent_rows(target: Target, head: Linear | None, counts: np.ndarray) -> dict[str, Any]:
    """The initial `own_head` and `offsets`: the target head's rows for the most frequent tokens."""
    if head is None:
        return {}
    ids = np.sort(np.argsort(-counts, kind="stable")[: head.outputs]).astype(np.int32)
    rows = target.output_head.linear.rows(jnp.asarray(ids), target.dtype)
    offsets = replicate(ids - np.arange(len(ids), dtype=np.int32), target.mesh)
    return {"own_head": head.with_matrix(rows), "offsets": offsets}


def near_chance(norm: RmsNorm, head: Head) -> RmsNorm:
    """A new drafter's final norm, changed so that the head's first logits are nearly equal.

    With a tied head, a state that still holds its input's embedding gives that token a huge logit.
    Random signs undo that, and a smaller scale limits the spread of the other logits.
    """
    tokens = jnp.arange(0, head.size, -(-head.size // _SAMPLED_ROWS))
    rows = np.asarray(head.linear.rows(tokens, jnp.float32)) * head.scale
    if (spread := np.sqrt(rows.var(0).sum())) <= _LOGIT_SPREAD:
        return norm
    signs = np.random.default_rng(0).choice([-1, 1], norm.weight.shape)
    factors = (signs * _LOGIT_SPREAD / spread).astype(norm.weight.dtype)
    return norm.replace(weight=norm.weight * factors)


def stored_maps(offsets: Offsets | None, vocab: int) -> dict[str, Any]:
    """The checkpoint's `d2t` and `t2d` tensors, in the dtypes that SGLang and vLLM read."""
    if offsets is None:
        return {}
    wide = np.asarray(offsets, np.int64)
    return {"d2t": wide, "t2d": np.isin(np.arange(vocab), wide + np.arange(len(wide)))}
