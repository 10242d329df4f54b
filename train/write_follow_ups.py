"""Writes longer prompts: conversations that the target has answered, each with one more turn."""

import json
import random
import re
import tomllib
from pathlib import Path

import tyro
from prompt_sources import around_a_turn

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.files import write_atomically
from ddtree_jax.targets.loading import DEFAULT_TARGET
from ddtree_jax.training.data.corpus import read_documents

SEEDS = Path(__file__).parent / "seeds"


def main(
    prompts: Path,
    corpus: Path,
    output: Path,
    count: int,
    longest: int = 480,
    target: str = DEFAULT_TARGET,
) -> None:
    """Adds a user's turn to some of the answers that a corpus has.

    Args:
        prompts: Rows from write_prompts.py or from this script.
        corpus: The folder in which `ddtree train` has stored its answers to them.
        output: Gets rows of the same form, whose `text` is the new turn.
        count: How many rows to write.
        longest: The most tokens that a new prompt may have.
        target: The model that wrote the answers.
    """
    console.start_jax()
    model, rng = dd.load_target(target), random.Random(0)
    assert model.tokenizer is not None
    tokenizer, (before, after) = model.tokenizer.native, around_a_turn(model)
    turn_ends, user_begins = after.split()[0], before.split()[-1]
    lists = tomllib.loads((SEEDS / "patterns.toml").read_text())
    lists |= tomllib.loads((SEEDS / "follow_ups.toml").read_text())
    lists |= {"word": lists["daily_topic"], "number": [str(n) for n in range(2, 200)]}

    def fill(pattern: str) -> str:
        return re.sub(r"<([a-z_]+)>", lambda match: fill(rng.choice(lists[match[1]])), pattern)

    rows = map(json.loads, prompts.read_text(encoding="utf-8").splitlines())
    kinds, written = {tuple(row["input_ids"]): row["kind"] for row in rows}, []
    for tokens, is_answer in read_documents(corpus, model):
        if not (kind := kinds.get(tuple(tokens[~is_answer].tolist()))):
            continue
        answer = tokenizer.decode(tokens[is_answer].tolist(), skip_special_tokens=False)
        if not answer.endswith(turn_ends):  # It was cut off, so it loses its last, broken sentence.
            answer = answer[: max(answer.rfind(end) for end in (". ", ".\n")) + 1] + turn_ends
        text = fill(f"<{kind}>")
        more = f"{answer}\n{user_begins}\n{text}{after}"
        ids = tokens[~is_answer].tolist() + tokenizer.encode(more, add_special_tokens=False).ids
        if answer != turn_ends and len(ids) <= longest:
            written.append(json.dumps({"kind": kind, "text": text, "input_ids": ids}) + "\n")
    write_atomically(output, "".join(rng.sample(written, min(count, len(written)))))


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
