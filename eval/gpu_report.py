"""Turns the records of gpu_check.py's stages into ratios, a table and a plot."""

import io
from typing import Any

from ddtree_jax.ops.attention.measure import MOST_ERROR
from ddtree_jax.pallas.cards import KERNELS

Record = dict[str, Any]
_AXES = ("nodes", "context", "rows")


def is_right(record: Record) -> bool:
    return bool(record.get("error", float("inf")) <= MOST_ERROR)


def _timed_at(records: list[Record], like: Record) -> list[Record]:
    same = [r for r in records if all(r[axis] == like[axis] for axis in _AXES)]
    return [r for r in same if r.get("seconds") and is_right(r)]


def compare(records: list[Record], bandwidth: float | None) -> list[Record]:
    """Adds the share of memory bandwidth and, for a kernel, its speed over the fastest peer's."""
    compared = []
    for record in records:
        added: Record = {}
        rivals = _timed_at(records, record)
        peers = [r for r in rivals if r["name"] not in KERNELS]
        if record in rivals and bandwidth:
            added["bandwidth_share"] = record["least_bytes"] / record["seconds"] / bandwidth
        if record in rivals and record["name"] in KERNELS and peers:
            best = min(peers, key=lambda r: r["seconds"])
            added |= {"fastest_peer": best["name"], "speedup": best["seconds"] / record["seconds"]}
        compared.append(record | added)
    return compared


def best_tilings(records: list[Record]) -> list[Record]:
    """For each kernel and shape, the fastest tiling and its speed over the first, the default."""
    best = []
    for record in records:
        rivals = [r for r in _timed_at(records, record) if r["name"] == record["name"]]
        if rivals and record is min(rivals, key=lambda r: r["seconds"]):
            best.append(record | {"speedup": rivals[0]["seconds"] / record["seconds"]})
    return best


def describe(record: Record) -> str:
    words = [f"{record[axis]:>6} {axis}" for axis in _AXES if axis in record]
    words.append(f"{record['name']:<13}")
    if "refused" in record:
        words.append(f"refused: {record['refused']}")
    if "error" in record:
        words.append(f"error {record['error']:.4f}{'' if is_right(record) else ' WRONG'}")
    if record.get("seconds"):
        words.append(f"{record['seconds'] * 1e6:9.1f} us")
    if "bandwidth_share" in record:
        words.append(f"{record['bandwidth_share']:4.0%} of bandwidth")
    if "share_of_round" in record:
        words.append(f"{record['share_of_round']:6.1%} of a round")
    if "speedup" in record:
        words.append(f"{record['speedup']:.2f}x {record.get('fastest_peer', 'the default')}")
    if "tiling" in record:
        words.append(str(record["tiling"]))
    return "  ".join(words)


def plot(records: list[Record], title: str) -> bytes:
    """A PNG with a panel for each axis through the first shape: times, or with none, errors."""
    from matplotlib.figure import Figure

    timed = any(record.get("seconds") for record in records)
    field, label, scale = ("seconds", "microseconds", 1e6) if timed else ("error", "error", 1)
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title)
    for axis, panel in zip(_AXES, figure.subplots(1, len(_AXES), sharey=True), strict=True):
        fixed = {other: records[0][other] for other in _AXES if other != axis}
        shown = [r for r in records if r.get(field) and is_right(r) and fixed.items() <= r.items()]
        for colour, name in enumerate(dict.fromkeys(record["name"] for record in records)):
            if points := sorted((r[axis], r[field] * scale) for r in shown if r["name"] == name):
                style = f"C{colour}o{'-' if name in KERNELS else '--'}"
                panel.loglog(*zip(*points, strict=True), style, label=name)
        panel.set(xlabel=axis, title=", ".join(f"{name} {size}" for name, size in fixed.items()))
    figure.axes[0].set_ylabel(label)
    figure.axes[0].legend()
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
