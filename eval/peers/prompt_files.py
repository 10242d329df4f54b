"""Prompts from JSON Lines, as GSM8K, HumanEval and MT-Bench are published."""

import gzip
import json
from pathlib import Path

_FIELDS = ("question", "prompt", "turns", "instruction", "problem", "text")


def read(path: Path) -> list[str]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            prompts = [_prompt(json.loads(line)) for line in file if line.strip()]
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path} as JSON Lines: {error}") from None
    if not prompts:
        raise SystemExit(f"{path} holds no prompts; add at least one")
    return prompts


def _prompt(row: object) -> str:
    for field in _FIELDS if isinstance(row, dict) else ():
        match row.get(field):
            case str(text) | [str(text), *_]:
                return text
    raise ValueError(f"a row has no text under any of {', '.join(_FIELDS)}")
