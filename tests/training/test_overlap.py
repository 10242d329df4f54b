import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "train/overlap.py"))
REPORTED = "A baker sells 12 rolls each morning and 7 cakes each night. How much does she sell?"


@pytest.mark.parametrize(
    ("text", "is_copy"),
    [
        ("Solve: a baker sells 30 rolls each morning, and 2 cakes each night. Why?", True),
        ("A cook sells 12 rolls each morning and 7 cakes each day. How much does she sell?", True),
        ("name a COLOUR", True),
        ("A baker sells bread. How much does she earn?", False),
        ("Name a colour of the rainbow.", False),
    ],
)
def test_near_copies_are_found_and_other_prompts_pass(text, is_copy, tmp_path):
    reported, prompts = tmp_path / "reported.txt", tmp_path / "prompts.jsonl"
    reported.write_text(f"{REPORTED}\nName a colour.\n")
    prompts.write_text(f'{{"input_ids": [1], "text": "{text}"}}\n')
    if is_copy:
        with pytest.raises(SystemExit, match="1 are near copies"):
            SCRIPT["main"]([prompts], [reported])
    else:
        assert SCRIPT["main"]([prompts], [reported]) is None
