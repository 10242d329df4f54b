"""Some chat templates, such as gpt-oss's and Llama 3.2's, write today's date into every prompt.

Work that can resume must see the same prompts tomorrow, so it keeps the time at which it began.
"""

import dataclasses
import datetime
from pathlib import Path

from ddtree_jax.files.storage import read_json, write_json
from ddtree_jax.layers.config import reading
from ddtree_jax.targets.target import Target

# Hidden, since it may be written before the folder is claimed.
_NOTE = ".began.json"


def time_for(target: Target) -> str | None:
    """The present, if the target's template reads the clock."""
    is_dated = target.tokenizer and "strftime_now" in str(target.tokenizer.chat_template)
    return datetime.datetime.now().isoformat() if is_dated else None


def at_time(target: Target, time: str | None) -> Target:
    if time is None or target.tokenizer is None:
        return target
    now = datetime.datetime.fromisoformat(time)
    return target.replace(tokenizer=dataclasses.replace(target.tokenizer, now=now))


def as_it_began(target: Target, folder: Path) -> Target:
    """Fixes the chat template's clock at the time when work in this folder began."""
    if (now := time_for(target)) is None:
        return target
    if not (note := folder / _NOTE).exists():
        write_json(note, {"time": now})
    with reading(str(note)):
        return at_time(target, read_json(note)["time"])
