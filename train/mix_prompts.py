"""Writes the bundled drafter's prompts, from public files that train/README.md lists."""

import json
import random
from pathlib import Path

import tyro

from ddtree_jax.files import write_atomically

MBPP_TEST_IDS = range(11, 511)
# Of every 16 prompts.
SHARES = {"mathematics": 13, "code": 1, "chat": 2}
LONGEST_PROMPT = 320  # characters; reading a prompt costs time and teaches nothing


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def main(
    gsm8k_train: Path, mbpp: Path, self_instruct: list[Path], output: Path, count: int = 704
) -> None:
    """Interleaves the sources, so that a shorter list is a prefix of a longer one."""
    tasks = [task for path in self_instruct for task in read(path)]
    pools = {
        "mathematics": [row["question"] for row in read(gsm8k_train)],
        "code": [row["text"] for row in read(mbpp) if row["task_id"] not in MBPP_TEST_IDS],
        "chat": [f"{t['instruction']}\n\n{t['instances'][0]['input']}".strip() for t in tasks],
    }
    for name, pool in pools.items():
        pools[name] = [prompt for prompt in pool if len(prompt) <= LONGEST_PROMPT]
        random.Random(0).shuffle(pools[name])
    prompts: list[str] = []
    while len(prompts) < count and any(pools.values()):
        for name, share in SHARES.items():
            prompts += pools[name][:share]
            del pools[name][:share]
    write_atomically(output, "".join(json.dumps({"prompt": p}) + "\n" for p in prompts[:count]))


if __name__ == "__main__":
    tyro.cli(main)
