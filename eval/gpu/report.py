"""Turns the records of `make gpu-check` into a short report and a plot."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ddtree_jax.ops.guard import MOST_ERROR
from ddtree_jax.pallas.cards import KERNELS
from eval.gpu.stage import Record

_AXES = ("nodes", "context", "rows")
_LOG_LINES = 12


class Results(NamedTuple):
    """How each job ended, with its log; and every record, which names its stage."""

    jobs: dict[str, Record]
    records: list[Record]

    def of(self, *stages: str) -> list[Record]:
        return [record for record in self.records if record["stage"] in stages]

    @property
    def machine(self) -> Record:
        return next(iter(self.of("machine")), {})


def _is_right(record: Record) -> bool:
    return record.get("right", True) and record.get("error", 0) <= MOST_ERROR


def all_is_well(results: Results) -> bool:
    """A peer's wrong answer is no fault of ours."""
    ours = [r for r in results.records if r["stage"] != "torch" and r.get("name") != "cudnn"]
    finished = all(job["ending"] == "finished" for job in results.jobs.values())
    return finished and all(map(_is_right, ours))


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    if cells := [[str(cell) for cell in row] for row in rows]:
        widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
        yield f"\n{title}"
        for row in (header, *cells):
            yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _microseconds(record: Record | None) -> str:
    if record is None or "refused" in record:
        return "refused" if record else ""
    if not _is_right(record):
        return "WRONG"
    return f"{record['seconds'] * 1e6:.1f}" if "seconds" in record else "right"


def _ratio(above: float | None, below: float | None, digits: int = 2) -> str:
    return f"{above / below:.{digits}f}" if above and below else ""


def _reading(size: int, machine: Record) -> float | None:
    return size / machine["bandwidth"] if "bandwidth" in machine else None


def _fastest(records: Iterable[Record]) -> Record:
    timed = (record for record in records if "seconds" in record and _is_right(record))
    return min(timed, key=lambda record: record["seconds"], default={})


def _by_shape(records: list[Record]) -> Iterator[tuple[tuple[int, ...], list[Record]]]:
    def shape(record: Record) -> tuple[int, ...]:
        return tuple(record[axis] for axis in _AXES)

    ordered = sorted(records, key=lambda record: shape(record)[::-1])
    return ((sizes, list(group)) for sizes, group in itertools.groupby(ordered, shape))


def _attention(results: Results) -> Iterator[str]:
    records = results.of("attention", "torch")
    names = sorted({r["name"] for r in records}, key=lambda name: (name not in KERNELS, name))

    def row(sizes: tuple[int, ...], group: list[Record]) -> list[object]:
        by_name, first = {record["name"]: record for record in group}, group[0]
        ours = _fastest(r for r in group if r["name"] in KERNELS).get("seconds")
        peer = _fastest(r for r in group if r["name"] not in KERNELS).get("seconds")
        return [
            *sizes,
            *(_microseconds(by_name.get(name)) for name in names),
            _ratio(ours, peer),
            _ratio(ours, _reading(first["least_bytes"], results.machine)),
            _ratio(first["least_operations"] / 1e12, ours, 0),
        ]

    title = "Attention with Qwen3-8B's heads, in microseconds; then the best kernel's time"
    header = [*_AXES, *names, "/ best peer", "/ reading", "TFLOP/s"]
    return _table(title, header, itertools.starmap(row, _by_shape(records)))


def _tunings(results: Results) -> Iterator[str]:
    rows = []
    for (sizes, group), kernel in itertools.product(_by_shape(results.of("tune")), KERNELS):
        tried = [record for record in group if record["name"] == kernel]
        if best := _fastest(tried):
            tiling = " ".join(f"{key}={value}" for key, value in best["tiling"].items())
            rows.append([*sizes, kernel, _ratio(best["seconds"], tried[0]["seconds"]), tiling])
    return _table("The fastest tilings", [*_AXES, "kernel", "/ default", "tiling"], rows)


def _rounds(results: Results) -> Iterator[str]:
    records = [record for record in results.of("round") if "launches" not in record]
    plain = {r["sampling"]: r.get("seconds") for r in records if not r["budget"]}
    launches = {
        (r["budget"], r["sampling"]): f"{sum(count for count, _ in r['launches'].values()):.0f}"
        for r in results.of("round")
        if r.get("launches")
    }
    rows = [
        [
            r["budget"] or "plain",
            r["sampling"],
            r["attention"],
            _ratio(r.get("seconds"), 1e-3) or "ran",
            _ratio(r.get("seconds"), plain.get(r["sampling"])),
            _ratio(r.get("seconds"), _reading(r["least_bytes"], results.machine)),
            launches.get((r["budget"], r["sampling"]), ""),
        ]
        for r in records
    ]
    header = ["budget", "sampling", "attention", "ms", "/ plain", "/ reading", "launches"]
    return _table("A round, with random weights", header, rows)


def _products(results: Results) -> Iterator[str]:
    rows = [
        [
            r["format"],
            r["shape"],
            r["tokens"],
            _microseconds(r),
            _ratio(r.get("seconds"), r.get("xla_seconds")),
            _ratio(r.get("seconds"), _reading(r["bytes"], results.machine)),
        ]
        for r in results.of("products")
    ]
    header = ["format", "shape", "tokens", "microseconds", "/ XLA", "/ reading"]
    return _table("Products", header, rows)


def _answers(results: Results) -> Iterator[str]:
    records = [record for record in results.of("answers") if "budget" in record]
    rows = [
        [
            r["shape"],
            r["budget"],
            f"{r['tau']:.2f}",
            _ratio(r.get("speed"), 1, 0),
            _ratio(r.get("speed"), r.get("plain_speed")),
            f"{r['equal']} of {r['answers']}",
            f"{r['shared_start']:.0f}",
        ]
        for r in records
    ]
    header = ["shape", "budget", "tau", "tokens/s", "/ plain", "equal to plain", "median agreed"]
    target = records[0]["target"] if records else ""
    return _table(f"Greedy answers of {target}, in bfloat16", header, rows)


def _heading(machine: Record) -> Iterator[str]:
    if "bandwidth" in machine:
        reads, peak = (machine[key] / 1e12 for key in ("bandwidth", "peak_bandwidth"))
        yield f"{machine['card']}, jax {machine['jax']}; reads {reads:.2f} of {peak:.2f} TB/s"
    elif machine:
        yield f"jax {machine['jax']} found no NVIDIA GPU: in this rehearsal, nothing was timed"


def _troubles(results: Results) -> Iterator[str]:
    for record in results.of("tests"):
        yield f"tests: {record['summary']}"
    for refusal in dict.fromkeys(r["refused"] for r in results.records if "refused" in r):
        yield f"refused: {refusal}"
    for name, job in results.jobs.items():
        failed_tests = name == "tests" and not all(map(_is_right, results.of("tests")))
        if job["ending"] != "finished" or failed_tests:
            yield f"\n{name} {'failed' if failed_tests else job['ending']}:"
            yield from (f"    {line[:160]}" for line in job["log"][-_LOG_LINES:])


def text(results: Results) -> str:
    tables = (part(results) for part in (_rounds, _attention, _tunings, _products, _answers))
    lines = [*_heading(results.machine), *itertools.chain(*tables), "", *_troubles(results)]
    return "\n".join(lines).strip() + "\n"


def plot(results: Results) -> bytes | None:
    """A PNG of attention's times, if any, with a panel for each axis through the first shape."""
    from matplotlib.figure import Figure

    records = [r for r in results.of("attention", "torch") if "seconds" in r and _is_right(r)]
    if not records:
        return None
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(results.machine.get("card", ""))
    for axis, panel in zip(_AXES, figure.subplots(1, len(_AXES), sharey=True), strict=True):
        fixed = {other: records[0][other] for other in _AXES if other != axis}
        shown = [record for record in records if fixed.items() <= record.items()]
        for colour, name in enumerate(sorted({record["name"] for record in records})):
            if points := sorted((r[axis], r["seconds"] * 1e6) for r in shown if r["name"] == name):
                style = f"C{colour}o{'-' if name in KERNELS else '--'}"
                panel.loglog(*zip(*points, strict=True), style, label=name)
        panel.set(xlabel=axis, title=", ".join(f"{name} {size}" for name, size in fixed.items()))
    figure.axes[0].set_ylabel("microseconds")
    figure.axes[0].legend()
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
