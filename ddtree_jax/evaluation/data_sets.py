"""Prompts to measure on: the data sets of the DDTree paper by name, and any local file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import load_data_set
from ddtree_jax.files.records import TWICE, exists, read_records
from ddtree_jax.text.prompt_files import FIELDS, Prompt, read_prompts

Record = Mapping[str, Any]


class Conversation(NamedTuple):
    """A first prompt, and the user's messages that follow each answer."""

    prompt: Prompt
    follow_ups: Sequence[str] = ()


class DataSet(NamedTuple):
    """A data set on the Hugging Face Hub.

    Attributes:
        sample: How many of its rows the paper takes.
        turns: Makes the user's messages from a row.
    """

    repository: str
    split: str
    sample: int
    turns: Callable[[Record], Sequence[str]]
    configuration: str | None = None
    files: tuple[str, ...] = ()


def _filled(template: str) -> Callable[[Record], list[str]]:
    return lambda row: [template.format_map(row)]


def _alpaca(row: Record) -> list[str]:
    return [row["instruction"] + (f"\n\nInput:\n{row['input']}" if row.get("input") else "")]


def _live_code_bench(row: Record) -> list[str]:
    starter = row.get("starter_code")
    form = (
        "Use the following code structure" if starter else "Write your code in the following format"
    )
    return [
        "You are an expert Python programmer. You will be given a question (problem specification) "
        "and will generate a correct Python program that matches the specification and passes all "
        "tests. You will NOT return anything except for the program\n\n"
        f"### Question:\n{row['question_content']}\n\n"
        f"### Format: {form}:\n```python\n{starter or '# YOUR CODE HERE'}\n```\n\n"
        "### Answer: (use the provided format with backticks)"
    ]


# The wording of the prompts is that of the DDTree and DFlash papers' benchmarks, to the letter.
_BOXED = "\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n"
_FIX = "Problem Statement:\n{problem_statement}\nPlease fix the issue described above."
_PROBLEM = _filled("{problem}" + _BOXED)

DATA_SETS = {
    "math500": DataSet("HuggingFaceH4/MATH-500", "test", 128, _PROBLEM),
    "gsm8k": DataSet("openai/gsm8k", "test", 128, _filled("{question}" + _BOXED), "main"),
    "aime24": DataSet("HuggingFaceH4/aime_2024", "train", 30, _PROBLEM),
    "aime25": DataSet("MathArena/aime_2025", "train", 30, _PROBLEM),
    "humaneval": DataSet(
        "openai/openai_humaneval", "test", 164, _filled(_SOLVE + "```python\n{prompt}\n```")
    ),
    "mbpp": DataSet("google-research-datasets/mbpp", "test", 128, _filled("{prompt}"), "sanitized"),
    "livecodebench": DataSet(
        "livecodebench/code_generation_lite",
        "test",
        128,
        _live_code_bench,
        files=tuple(f"test{part}.jsonl" for part in ("", *range(2, 7))),
    ),
    "swe-bench": DataSet("princeton-nlp/SWE-bench_Lite", "test", 128, _filled(_FIX)),
    "mt-bench": DataSet(
        "HuggingFaceH4/mt_bench_prompts", "train", 80, lambda row: row.get("turns") or row["prompt"]
    ),
    "alpaca": DataSet("tatsu-lab/alpaca", "train", 128, _alpaca),
}


def known_name(source: str) -> str | None:
    """The paper's data set that `source` names, if any. A file of the same name wins over it."""
    name = source.partition("=")[0]
    return name if name in DATA_SETS and not Path(source).is_file() else None


def check_source(source: str) -> None:
    if known_name(source) is None and not exists(source):
        raise InputError(
            f"{source!r} is neither a file nor a known data set; use a prompt file or one of "
            f"{', '.join(DATA_SETS)}"
        )


def read_data_set(
    source: str, count: int | None = None, field: str | None = None
) -> list[Conversation]:
    """Reads a prompt file, `NAME` from the hub, or `NAME=FILE`, a local copy of that data set.

    Args:
        count: How many prompts to take. A file gives its first rows, or all if None. A named data
            set is sampled as in the paper, and with the paper's count if None.
        field: The key or column of a prompt file that holds the prompt.
    """
    check_source(source)
    if count is not None and count < 1:
        raise InputError(f"the count of prompts cannot be {count}; use 1 or more")
    if (name := known_name(source)) is None:
        return [Conversation(row.prompt) for row in read_prompts(source, field, count)]
    data_set = DATA_SETS[name]
    try:
        turns = [data_set.turns(row) for row in _rows(data_set, source.partition("=")[2])]
    except KeyError as error:
        raise InputError(f"a row of {source} has no {error}; give a copy of {name}") from error
    if len(turns) > (count := count or data_set.sample):
        # The order of `shuffle(seed=0)` in the `datasets` package, which the paper used.
        turns = [turns[n] for n in np.random.default_rng(0).permutation(len(turns))[:count]]
    return [Conversation(first, rest) for first, *rest in turns]


def _rows(data_set: DataSet, copy: str) -> Iterator[Record]:
    """The data set's rows, from a local `copy` if there is one."""
    if not copy:
        repository = data_set.repository
        files = [f"hf://datasets/{repository}/{name}" for name in data_set.files]
        yield from load_data_set(repository, data_set.split, data_set.configuration, files)
        return
    for value, where, is_cells, is_whole in read_records(copy, FIELDS):
        for row in value if is_whole and isinstance(value, list) else [value]:
            if is_cells or not isinstance(row, Mapping):
                raise InputError(
                    f"{where} is not a row of {data_set.repository}; give a copy of that in JSON "
                    "or Parquet, or leave out the name to read the file's own prompts"
                )
            yield {key: x for key, x in row.items() if x is not None and x is not TWICE}
