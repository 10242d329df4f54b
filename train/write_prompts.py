"""Writes the bundled drafter's prompts: public ones, and many more that the target makes up.

train/README.md lists the public files.
"""

import json
import random
import re
from pathlib import Path

import tyro
from overlap import RUN, runs, words_of
from prompt_sources import (
    QUOTES,
    STEP_BY_STEP,
    around_a_turn,
    library_stubs,
    mbpp_forms,
    mbpp_signature,
    read_public,
    task_text,
    trimmed,
)

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.engine.generation import in_order, updates
from ddtree_jax.files import write_atomically
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.progress import progress
from ddtree_jax.targets.loading import DEFAULT_TARGET
from ddtree_jax.targets.target import Target

SHARES = {"mathematics": 5, "code": 4, "chat": 7}  # of every 16 prompts
LONGEST_PROMPT = 256  # tokens, with the chat template
MOST_INVENTED = 112  # tokens


def renumbered(question: str, rng: random.Random) -> str:
    return re.sub(r"\d+", lambda match: str(rng.randint(2, 2 * int(match[0]) + 2)), question)


def first_words(text: str, fewest: int, most: int, rng: random.Random) -> str:
    return " ".join(text.split()[: rng.randint(fewest, most)])


def word_runs(text: str) -> set[tuple[str, ...]]:
    return runs(words_of(text), RUN)


class Author:
    """Has the target finish a user's turn of which it is given the first words."""

    def __init__(self, target: Target, batch_size: int) -> None:
        assert target.tokenizer is not None
        self._target, self._batch_size = target, batch_size
        self._tokenizer = target.tokenizer.backend
        self._before, self._after = around_a_turn(target)

    def encode(self, prompts: list[str], whole: bool = True) -> list[list[int]]:
        texts = [self._before + prompt + self._after * whole for prompt in prompts]
        return self._tokenizer(texts, add_special_tokens=False)["input_ids"]

    def finish(self, openings: list[str]) -> list[str]:
        if not openings:
            return []
        requests = [
            dd.Request(ids, max_new_tokens=MOST_INVENTED, temperature=0.8, seed=seed)
            for seed, ids in enumerate(self.encode(openings, whole=False))
        ]
        engine, endings = dd.Engine(self._target, batch_size=self._batch_size), []
        with progress("Writing prompts", len(requests)) as show:
            for reply in in_order(updates(engine, requests, MOST_INVENTED)):
                if reply.error:
                    raise dd.InputError(reply.error)
                endings.append(reply.token_ids)
                show(len(endings), "")
        texts = self._tokenizer.backend_tokenizer.decode_batch(endings, skip_special_tokens=True)
        return [opening + text for opening, text in zip(openings, texts, strict=True)]


def main(
    gsm8k_train: Path,
    mbpp: Path,
    self_instruct: list[Path],
    avoid: list[Path],
    output: Path,
    count: int = 65_536,
    batch_size: int = 1024,
    target: str = DEFAULT_TARGET,
) -> None:
    """Interleaves the three kinds, so that every prefix of the list has the same mixture.

    Args:
        gsm8k_train: GSM8K's train split.
        mbpp: All of MBPP; its test tasks are left out.
        self_instruct: Self-Instruct's task files.
        avoid: Prompts for reporting. One that shares ten words in a row with them is dropped.
        output: Gets a row of token ids for each prompt.
        count: About how many prompts to write.
        batch_size: How many the target writes at once.
        target: The model that writes them.
    """
    console.start_jax()
    rng, author = random.Random(0), Author(dd.load_target(target), batch_size)
    questions, programs, tasks = read_public(gsm8k_train, mbpp, self_instruct)
    signatures = [mbpp_signature(task) for task in programs]
    pools = {
        "mathematics": questions
        + [renumbered(q, rng) + STEP_BY_STEP * (rng.random() < 0.4) for q in questions],
        "code": [form for task in programs for form in mbpp_forms(task)[:3]]
        + list(library_stubs(with_methods=False)),
        "chat": list(map(task_text, tasks)),
    }

    def opening(kind: str) -> str:
        if kind == "mathematics":
            return first_words(rng.choice(questions), 6, 16, rng)
        if kind == "chat":
            return first_words(rng.choice(tasks)["instruction"], 0, 4, rng)
        if rng.random() < 0.3:
            return first_words(rng.choice(programs)["text"], 4, 7, rng)
        header = "from typing import List\n\n\n" * (rng.random() < 0.3)
        return f"{header}{rng.choice(signatures)}\n    {QUOTES}"

    wanted = {kind: count * share // sum(SHARES.values()) for kind, share in SHARES.items()}
    kinds = [kind for kind, pool in pools.items() for _ in range(wanted[kind] - len(pool))]
    for kind, text in zip(kinds, author.finish([opening(kind) for kind in kinds]), strict=True):
        pools[kind].append(trimmed(kind, text))

    reported = [str(row.prompt) for path in avoid for row in read_prompts(path)]
    forbidden = set().union(*map(word_runs, reported))
    placed = []
    for kind, pool in pools.items():
        fresh = [
            text
            for text in dict.fromkeys(pool)
            if text.strip() and forbidden.isdisjoint(word_runs(text))
        ]
        rng.shuffle(fresh)
        kept = [ids for ids in author.encode(fresh) if len(ids) <= LONGEST_PROMPT][: wanted[kind]]
        console.say(f"{kind}: kept {len(kept)} of {len(pool)}")
        placed += [(number / len(kept), kind, ids) for number, ids in enumerate(kept)]
    rows = [json.dumps({"kind": kind, "input_ids": ids}) + "\n" for _, kind, ids in sorted(placed)]
    write_atomically(output, "".join(rows))


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
