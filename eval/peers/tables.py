"""The race's figures, as Markdown."""

from collections.abc import Mapping, Sequence

from eval.peers.entrant import Entrant
from eval.peers.tuner import LONG_PROMPT_TOKENS


def figures(entrants: Sequence[Entrant]) -> str:
    first, rows = entrants[0], []
    for entrant in entrants:
        pairs = zip(entrant.all_runs, first.all_runs, strict=True)
        same = [a.token_ids == b.token_ids for a, b in pairs]
        speeds = [f"{speed:.1f}" for speed in entrant.speeds]
        times = _cell(entrant.step_milliseconds, ".1f"), _cell(entrant.reading_seconds, ".3f")
        rows.append([entrant.name, *speeds, *times, f"{sum(same)} of {len(same)}"])
    times = "plain step, ms", f"prefill of {LONG_PROMPT_TOKENS} tokens, s"
    return _table(["", *_speed_columns(first), *times, "answers as in the first row"], rows)


def ratios(ours: Sequence[Entrant], peers: Sequence[Entrant]) -> str:
    """A table of our figures divided by each peer's.

    Speed is compared with the peer's fastest method on each file, and times with its `plain`.
    """
    rows = []
    for entrant in ours:
        for plain in (peer for peer in peers if peer.method == "plain"):
            rivals = [peer.speeds for peer in peers if peer.model == plain.model]
            speeds = map(_ratio, entrant.speeds, map(max, zip(*rivals, strict=True)))
            step = _ratio(entrant.step_milliseconds, plain.step_milliseconds)
            reading = _ratio(entrant.reading_seconds, plain.reading_seconds)
            rows.append([entrant.name, plain.model, *speeds, step, reading])
    return _table(["", "over", *_speed_columns(ours[0]), "plain step", "prefill"], rows)


def settings(peers: Sequence[Entrant]) -> str:
    rows = [[p.name, p.decoding.name, p.reading.name if p.reading else ""] for p in peers]
    return _table(["fastest setting", "to decode", "to prefill"], rows)


def divergences(means: Mapping[str, float], tokens: int) -> str:
    rows = [[name, f"{mean:.3g}"] for name, mean in means.items()]
    return _table(["", f"mean KL from the exact model over {tokens} tokens, nats"], rows)


def _speed_columns(entrant: Entrant) -> list[str]:
    return [f"tokens/s, {file}" for file in entrant.runs]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _ratio(value: float | None, base: float | None) -> str:
    return _cell(value / base if value and base else None, ".2f")
