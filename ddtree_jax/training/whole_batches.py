"""Many answers at once, as an accelerator likes them.

The engine reads one prompt at a time and returns to the host whenever a row ends. With a thousand
rows on a GPU that costs far more than the idle rows of a batch that starts and ends together.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ddtree_jax.decode import loop
from ddtree_jax.decode.batch import Batch
from ddtree_jax.decode.engine import resolve_attention
from ddtree_jax.decode.request import Request
from ddtree_jax.decode.state import Status, capacity_for, new_state
from ddtree_jax.errors import InputError
from ddtree_jax.models.mesh import DATA
from ddtree_jax.models.target import Target
from ddtree_jax.training.corpus import Document

_PREFILLED_AT_ONCE = 32_768  # tokens, over all rows

_prefill = jax.jit(loop.prefill, static_argnames="chunk_size", donate_argnames="state")
_run = jax.jit(loop.run, donate_argnames="state")


def answer_in_whole_batches(
    target: Target, requests: Sequence[Request], batch_size: int
) -> Iterator[Document]:
    """For requests whose prompts are token ids and whose limits are set."""
    rows = min(batch_size, len(requests))
    rows += -rows % target.mesh.shape[DATA]
    longest = max(len(r.prompt) + (r.max_new_tokens or 0) for r in requests)
    Batch(target, None, ()).check_fits(rows, capacity_for(longest))
    target = target.replace(attention=resolve_attention("auto", target, None, None))
    chunk_size = min(max(_PREFILLED_AT_ONCE // rows, 16), 512)

    for first in range(0, len(requests), rows):
        group = list(requests[first : first + rows])
        state = new_state(target, None, group + group[:1] * (rows - len(group)))
        state = _prefill(target, None, state, chunk_size=chunk_size)
        sequences = jax.device_get(_run(target, None, state, None).sequences)
        if (sequences.status == Status.NOT_FINITE).any():
            raise InputError("the target's logits are not finite; check its weights")
        for row in range(len(group)):
            tokens = sequences.tokens[row, : sequences.length[row] + 1]
            yield Document(tokens, np.arange(len(tokens)) >= sequences.prompt_length[row])
