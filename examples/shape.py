"""A tree shape of one's own, compared with built-in ones by replay.

Or use it from the commands:

    ddtree ablate --prompts examples/prompts.txt --shapes best-first examples/shape.py:patient
    ddtree generate "Hello" --shape examples/shape.py:patient
"""

from pathlib import Path

import jax

import ddtree_jax as dd
from ddtree_jax.evaluation import Replay, ablate, record
from ddtree_jax.tree import Draft, Frontier, Tree, as_shape, grow


@as_shape
def patient(draft: Draft, budget: int) -> Tree:
    """Best-first, with a toll on each step down, so that it grows wide before it grows deep."""
    guesses = draft.children(budget)

    def children(depth: int, frontier: Frontier) -> tuple[jax.Array, jax.Array]:
        tokens, log_probs = guesses(depth, frontier)
        return tokens, log_probs - 0.3

    return grow(draft.root, children, budget=budget, depth=draft.slots)


def main() -> None:
    target = dd.load_target()
    drafter = dd.load_drafter(None, target)
    prompts = (Path(__file__).parent / "prompts.txt").read_text().splitlines()[::2]
    replay = Replay(target, drafter, record(target, drafter, prompts, max_new_tokens=24))
    print(ablate(replay, ["best-first", "chain", patient()], budgets=[7], timed=False))


if __name__ == "__main__":
    main()
