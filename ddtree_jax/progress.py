"""Progress bars and status lines for long work, on standard error."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

log = logging.getLogger("ddtree_jax")

_SECONDS_BETWEEN_LINES = 30.0


def note(message: str) -> contextlib.AbstractContextManager[object]:
    """Shows a temporary status line on a terminal. Print nothing else inside the block."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    return Live(
        Text(f"{message} ...", "dim"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextlib.contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `show(done, note)`: a bar on a terminal, and an occasional log line elsewhere.

    A third argument is a new estimate of the total.
    """
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn(description, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    last_line = time.monotonic()
    with bars.Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(done: int, note: str, total: int = total) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total, description=note)
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %d of %d  %s", description, done, total, note)

        yield show
