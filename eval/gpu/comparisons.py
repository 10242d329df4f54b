"""Sets each record of `make gpu-check` beside its baseline, for the tables and for the aims.

A figure is None where a record that it needs is missing, as all times are in a rehearsal.
"""

from collections.abc import Callable, Iterable, Sequence

from ddtree_jax.pallas.gpus import KERNELS
from eval.gpu.ledger_costs import RATES
from eval.gpu.results import Record, Results, is_right

SHAPE = ("nodes", "context", "rows")


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def matching(records: Iterable[Record], **fields: object) -> list[Record]:
    return [record for record in records if fields.items() <= record.items()]


def grouped(records: Iterable[Record], keys: Sequence[str]) -> list[tuple[Record, list[Record]]]:
    """The values of `keys` that occur, each with its records."""
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(str(record[key]) for key in keys), []).append(record)
    return [({key: group[0][key] for key in keys}, group) for group in groups.values()]


def fastest(records: Iterable[Record], cost: Callable[[Record], float] | None = None) -> Record:
    """The fastest record that is correct and timed, or an empty record if there is none."""
    timed = (record for record in records if record.get("seconds") and is_right(record))
    return min(timed, key=cost or (lambda record: record["seconds"]), default={})


def measured_rate(results: Results, work: str) -> float | None:
    """The GPU's measured `bytes` read, or `operations` done, in a second."""
    found = next((record for record in results.of("machine") if work in record), {})
    return ratio(found.get(work), found.get("seconds"))


def _over_reading(results: Results, seconds: float | None, size: int) -> float | None:
    return ratio(seconds, ratio(size, measured_rate(results, "bytes")))


def answers(results: Results) -> list[Record]:
    """Each decoding run beside the fastest plain decoding of its prompts, with any attention."""
    keys, rows = ("pair", "prompts", "mode", "attention"), []
    for _, group in grouped(results.of("answers"), keys):
        row = {key: value for record in group for key, value in record.items()}
        if "digests" in row:
            rows.append(row | {"speed": ratio(row["tokens"], row.get("seconds"))})
    for row in rows:
        plains = matching(rows, pair=row["pair"], prompts=row["prompts"], mode="plain")
        plain = fastest(plains, lambda record: -record["speed"]) or next(iter(plains), {})
        pairs = list(zip(row["digests"].split(), plain.get("digests", "").split(), strict=False))
        row["speed_up"] = ratio(row["speed"], plain.get("speed"))
        row["equal_share"] = sum(a == b for a, b in pairs) / len(pairs) if pairs else None
    return sorted(rows, key=lambda row: (row["pair"], row["prompts"], row["mode"] != "plain"))


def rounds(results: Results) -> list[Record]:
    """Each timed round beside the fastest plain step at its context, and beside `dflash`."""
    keys, rows = ("context", "sampling", "budget", "attention"), []
    for _, group in grouped(results.of("round"), keys):
        row = {key: value for record in group for key, value in record.items()}
        if "least_bytes" in row:
            rows.append(row)
    for row in rows:
        seconds, context = row.get("seconds"), row["context"]
        plain = fastest(matching(rows, context=context, sampling=row["sampling"], budget=0))
        peer = fastest(matching(results.of("dflash"), context=context, budget=row["budget"]))
        row["over_plain"] = ratio(seconds, plain.get("seconds"))
        row["over_reading"] = _over_reading(results, seconds, row["least_bytes"])
        row["dflash_seconds"] = peer.get("seconds") if row["sampling"] == "greedy" else None
        row["dflash_over_ours"] = ratio(row["dflash_seconds"], seconds)
    return sorted(rows, key=lambda row: [row[key] for key in keys])


def attention(results: Results) -> list[Record]:
    """Our fastest kernel beside the fastest library, for each shape. XLA counts as neither."""
    rows = []
    for shape, group in grouped(results.of("attention", "torch"), SHAPE):
        ours = fastest(r for r in group if r["name"] in KERNELS).get("seconds")
        peer = fastest(r for r in group if r["name"] not in (*KERNELS, "xla")).get("seconds")
        figures = {
            "by_name": {record["name"]: record for record in group},
            "over_peer": ratio(ours, peer),
            "over_reading": _over_reading(results, ours, group[0]["least_bytes"]),
            "teraflops": ratio(group[0]["least_operations"] / 1e12, ours),
        }
        rows.append(shape | figures)
    return sorted(rows, key=lambda row: [row[key] for key in reversed(SHAPE)])


def matmuls(results: Results) -> list[Record]:
    """The matmul kernel beside XLA, for each matrix and number of tokens.

    `over_reading` is the time over that of reading the weight, for the implementation that a model
    uses: XLA for a dense bfloat16 matrix, and otherwise the kernel.
    """
    rows = []
    for fields, group in grouped(results.of("matmuls"), ("format", "shape", "tokens")):
        by_way = {record["way"]: record for record in group}
        kernel, xla = (fastest(matching(group, way=w)).get("seconds") for w in ("kernel", "xla"))
        is_stack = len(fields["shape"]) == 3
        kind = "experts" if is_stack else fields["format"]
        used = xla if kind == "bfloat16" else kernel
        figures = {
            "over_xla": ratio(kernel, xla),
            "over_reading": _over_reading(results, used, group[0]["bytes"]),
        }
        rows.append(fields | {"kind": kind, "by_way": by_way} | figures)
    return rows


def variants(results: Results) -> list[Record]:
    """Each variant's `gain`, the share of time that it saves, and the `noise` between repeats."""
    rows = [row for row in results.of("variants") if "variant" in row]
    return [
        row
        | {
            "gain": 1 - row["seconds"] / row["absent_seconds"] if "seconds" in row else None,
            "noise": row["spread_seconds"] / row["seconds"] if "seconds" in row else None,
        }
        for row in rows
    ]


def training(results: Results) -> list[Record]:
    """Training speed, and its share of the GPU's peak FLOP/s.

    The peak is NVIDIA's figure for the fastest form of that GPU, so the share is never overstated.
    """
    gpu = (results.machine["gpu"] or "").replace("H200", "H100").replace(" ", "_")
    peak = next((rates.arithmetic for name, rates in RATES.items() if name in gpu), None)
    rows = []
    for record in filter(is_right, results.of("training")):
        rate = ratio(record["operations"], record.get("seconds"))
        figures = {
            "speed": ratio(record["labels"], record.get("seconds")),
            "peak_share": ratio(rate, peak),
            "matmul_share": ratio(rate, measured_rate(results, "operations")),
        }
        rows.append(record | figures)
    return rows
