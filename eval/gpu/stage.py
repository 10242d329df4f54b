"""What a stage of `make gpu-check` does in its own process: take turns on the card, and report."""

import contextlib
import faulthandler
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from filelock import FileLock

Record = dict[str, Any]
MARK = "record "
LOCK_VARIABLE = "DDTREE_CARD_LOCK"
_LONGEST_TURN_SECONDS = 200


@contextlib.contextmanager
def the_card() -> Iterator[None]:
    """Stages compile side by side, but only one at a time may time or autotune.

    A stage that hangs in its turn is ended, which frees the card for the others.
    """
    path = os.environ.get(LOCK_VARIABLE)
    with FileLock(path) if path else contextlib.nullcontext():
        faulthandler.dump_traceback_later(_LONGEST_TURN_SECONDS, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


if __name__ == "__main__":
    function, options = sys.argv[1], json.loads(sys.argv[2])
    for record in pkgutil.resolve_name(function)(**options):
        print(MARK + json.dumps(record), flush=True)
