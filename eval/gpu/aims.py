"""The project's aims for an H100 in bfloat16, and what a report has measured of each."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from eval.gpu import comparisons
from eval.gpu.comparisons import fastest, matching
from eval.gpu.results import Record, Results

_CONTEXTS = (512, 8192)


class Aim(NamedTuple):
    """One performance goal. `value` is None until measured. With no `bound`, it is only shown."""

    measure: str
    value: float | None
    sense: Literal["at least", "at most", ""] = ""
    bound: float | None = None

    @property
    def verdict(self) -> str:
        if self.value is None or self.bound is None:
            return "not measured" if self.value is None else ""
        is_met = self.value >= self.bound if self.sense == "at least" else self.value <= self.bound
        return "met" if is_met else "MISSED"


def _worst(rows: Iterable[Record], key: str) -> float | None:
    """The largest value of `key`, or None if any is missing, since that might be the worst."""
    values = [row[key] for row in rows]
    return None if None in values else max(values, default=None)


def _answers(results: Results) -> Iterator[Aim]:
    """The aims for default decoding, with the attention that `auto` chose, or else the fastest."""
    defaults = matching(comparisons.answers(results), mode="default")
    chosen = [record["attention"] for record in results.of("auto")]
    if not any("gsm8k" in row["prompts"].lower() for row in defaults):
        yield Aim("GSM8K: the default's speed over plain decoding's", None, "at least", 2.5)
    for fields, group in comparisons.grouped(defaults, ("pair", "prompts")):
        by_auto = [row for row in group if row["attention"] in chosen]
        row = fastest(by_auto or group, lambda row: -row["speed"]) or group[0]
        subject = f"{fields['prompts']}, {row['attention']}: the default's"
        bound = ("at least", 2.5) if "gsm8k" in fields["prompts"].lower() else ()
        yield Aim(f"{subject} speed over plain decoding's", row["speed_up"], *bound)
        yield Aim(
            f"{subject} answers that equal plain decoding's", row["equal_share"], "at least", 1
        )
        yield Aim(f"{subject} tokens that are the float32 argmax", row.get("argmax_share"))


def _rounds(results: Results) -> Iterator[Aim]:
    rows = matching(comparisons.rounds(results), sampling="greedy")
    for context in _CONTEXTS:
        plain, same, tree = (
            fastest(matching(rows, context=context, budget=budget)) for budget in (0, 15, 63)
        )
        at = f"Qwen3-8B at {context}:"
        yield Aim(f"{at} a plain step over its reading", plain.get("over_reading"), "at most", 1.15)
        yield Aim(f"{at} budget 63 in plain steps", tree.get("over_plain"), "at most", 1.2)
        yield Aim(f"{at} dflash's round over ours", same.get("dflash_over_ours"), "at least", 2)


def _kernels(results: Results) -> Iterator[Aim]:
    shapes = matching(comparisons.attention(results), context=8192)
    for nodes in (1, 16, 64, 256):
        over_peer = _worst(matching(shapes, nodes=nodes, rows=1), "over_peer")
        yield Aim(f"attention at {nodes} node(s) over the fastest library", over_peer, "at most", 1)
    teraflops = _worst(matching(shapes, nodes=64, rows=8), "teraflops")
    yield Aim("attention at 64 nodes and 8 rows, TFLOP/s", teraflops, "at least", 450)
    # With more tokens, a matmul is compute-bound and no longer memory-bound.
    matmuls = [row for row in comparisons.matmuls(results) if row["tokens"] <= 64]
    for kind in ("experts", "nvfp4", "block-fp8", "fp8", "bfloat16"):
        worst = _worst(matching(matmuls, kind=kind), "over_reading")
        yield Aim(
            f"{kind}: the worst matmul of up to 64 tokens over reading", worst, "at most", 1.5
        )


def _reported(results: Results) -> Iterator[Aim]:
    for kind, most in (("cold", 90), ("warm", 15)):
        seconds = fastest(matching(results.of("start"), start=kind)).get("seconds")
        yield Aim(
            f"Qwen3-8B: seconds from a {kind} start to the first token", seconds, "at most", most
        )
    row = fastest(matching(comparisons.training(results), features="computed"))
    yield Aim("Qwen3-8B: supervised tokens a second in training", row.get("speed"))
    yield Aim("Qwen3-8B: training's share of the GPU's peak", row.get("peak_share"))


def of(results: Results) -> list[Aim]:
    return [aim for part in (_answers, _rounds, _kernels, _reported) for aim in part(results)]
