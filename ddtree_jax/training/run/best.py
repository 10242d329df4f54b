"""Keeps a run's best drafter, and `best.json`, which says which step it is from."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.kinds import KINDS
from ddtree_jax.drafters.loading import SHAPES_FILE, read_config, weights_checksum
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json, write_atomically, write_json
from ddtree_jax.ops.mesh import sharding
from ddtree_jax.targets.target import Target
from ddtree_jax.training.recipe import Recipe, flatten
from ddtree_jax.training.run.export import write_drafter
from ddtree_jax.training.run.run_folder import read_metrics, with_first_shapes

_NOTE = "best.json"


class Best(NamedTuple):
    """The best step's line of the metrics, and the checksum of its weights if that is known."""

    record: Mapping[str, Any]
    checksum: str | None = None

    @property
    def tau(self) -> float:
        return float(self.record.get("tau_tree", 0))


def best_of(run: Path, step: int) -> Best:
    """The best step up to `step`: from `best.json`, or from the metrics if that cannot tell."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        if (noted := Best(**read_json(run / _NOTE))).record["step"] <= step:
            return noted
    earlier = [Best(record) for record in read_metrics(run) if record["step"] <= step]
    return max(reversed(earlier), key=lambda best: best.tau, default=Best({"step": step}))


def save_best(
    target: Target, drafter: Drafter, recipe: Recipe, run: Path, record: Mapping[str, Any]
) -> None:
    """Saves `drafter` as the run's best, given its line of the metrics."""
    drafter = jax.device_put(drafter.for_decoding(target), sharding(target.mesh, ()))
    if jax.process_index() == 0:
        write_drafter(run / "drafter", with_first_shapes(run, drafter), flatten(recipe), record)
        write_json(run / _NOTE, Best(record, weights_checksum(run / "drafter"))._asdict())


def is_whole(run: Path, best: Best, kind: type[Drafter]) -> bool:
    """Whether the run's saved drafter is undamaged.

    Intact weights that are not the run's own are refused, since they may be someone's only copy.
    """
    if (found := weights_checksum(run / "drafter")) is None:
        return False
    if best.checksum not in (None, found):
        raise InputError(
            f"{run / 'drafter/model.safetensors'} is not this run's; move it away, and the run's "
            "own is written again"
        )
    try:
        read_config(run / "drafter", None if kind.kind in KINDS else kind)
    except InputError:
        return False
    return True


@contextlib.contextmanager
def keeping_shapes(run: Path, is_same_step: bool) -> Iterator[None]:
    """Preserves the drafter's fitted shapes while the drafter is written again.

    They suit only the same weights, so for another step they go to the run's folder instead.
    """
    path = run / "drafter" / SHAPES_FILE
    content = path.read_bytes() if jax.process_index() == 0 and path.exists() else None
    yield
    if content is not None:
        write_atomically(path if is_same_step else run / SHAPES_FILE, content)
