"""The jobs that check tokens decoded through an attention kernel and the append kernel.

The append kernel needs heads of 128, which neither SmolLM2 nor the tests' models have.
"""

import dataclasses
import functools
from collections.abc import Iterator
from unittest import mock

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import ddtree_jax as dd
from ddtree_jax.ops import append
from eval.gpu import models
from eval.gpu.checkpoints import write_random_pair
from eval.gpu.forcing import shortfalls
from eval.gpu.results import Record
from eval.gpu.worker import Case, Setup

# With so few tokens to choose from, even a random drafter's trees have paths of several nodes.
_CONFIG = models.TINY | {"vocab_size": 8, "hidden_size": 128, "head_dim": 128}
# In nats, where the logits' deviation is 1. Rounding gives hundredths; a wrong KV cache, about 1.
_MOST_SHORTFALL = 0.2


def cases(setup: Setup, attention: str) -> Iterator[Case]:
    layers, limit, rows = (1, 24, 2) if setup.rehearsal else (4, 96, 4)
    folders = write_random_pair(_CONFIG | {"num_hidden_layers": layers}, setup.scratch)
    random = np.random.default_rng(0)
    prompts = [random.integers(8, size=2 + 3 * row).tolist() for row in range(rows)]

    def check() -> Record:
        target = dd.load_target(folders[0], dtype="bfloat16")
        drafter = dd.load_drafter(folders[1], target)
        spy, serves, name = mock.Mock(wraps=append.append), append.kernel_serves, attention
        if setup.rehearsal:  # Only the append kernel is interpreted, and only in the rounds.
            spy.side_effect = functools.partial(append.append, interpret=plgpu.InterpretGPUParams())
            target = target.replace(
                backend=dataclasses.replace(target.backend, prefill_attention="cudnn")
            )
            serves, name = lambda _, attention, __: attention != "cudnn", "xla"
        with mock.patch.multiple(append, append=spy, kernel_serves=serves):
            options = {"tree": dd.BestFirst(15), "batch_size": rows, "max_new_tokens": limit}
            replies = dd.generate(target, drafter, prompts, attention=name, **options)
            alone = dd.generate(target, None, prompts, attention=name, max_new_tokens=limit)
        equal = sum(x.token_ids == y.token_ids for x, y in zip(replies, alone, strict=True))
        if not spy.called:
            raise RuntimeError("decoding did not use the append kernel")
        reference = dd.load_target(folders[0], dtype="float32")
        gaps = shortfalls(reference, [(reply.prompt_ids, reply.token_ids) for reply in replies])
        return {
            "attention": name,
            "summary": f"{equal} of {rows} answers from a batch of trees equal plain decoding's",
            "tokens": len(gaps),
            "longest_path": max(length for reply in replies for length in reply.rounds),
            "argmax_share": gaps.count(0.0) / len(gaps),
            "worst_gap": max(gaps),
            "right": len(gaps) == rows * limit and max(gaps) <= _MOST_SHORTFALL,
        }

    if "append" in setup.probes:
        yield Case("heads of 128", check)
