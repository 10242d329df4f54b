"""Opens the recordings and experiments that earlier releases stored.

Format 1 has other digests of the models, and no checksums but a recording's CRC. Early files of
format 2 do not say which tokenizer they were made with. Either may be of a drafter that was never
quantised, or of one that is no longer the bundled drafter.
"""

import itertools
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.dflash import format_1
from ddtree_jax.drafters.loading import BUNDLED_DRAFTER
from ddtree_jax.evaluation.provenance import DRAFTERS_WEIGHTS, TOKENIZER, UNQUANTISED
from ddtree_jax.evaluation.writers import locked
from ddtree_jax.files.storage import claim_folder, read_manifest
from ddtree_jax.files.tensors import DamagedError, Header
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape

EXPERIMENT_VERSION = 2

# The digests of the drafters that commits 49a5e7d and d2034db bundled, each at block sizes 2 to 8.
_ONCE_BUNDLED = (
    *("76aba5e22497392e", "bcc21ddff9081ad7", "cf98cbe919f2c68f", "a53ce0ab32319f35"),
    *("849da6c785d51c08", "7af65f6a3782582a", "e2f9973f2cf66617"),
    *("f4af3a8d79a33163", "ca2678da50179f6c", "bdd707aaf8d3e811", "3dc51eb6a9104c05"),
    *("6b8b5688f390ef90", "0bac08a79569a5ba", "85e87159f5fc961c"),
)


def replaces_stored_drafter(drafter: Drafter, models: Mapping[str, str] | None) -> bool:
    """Whether `drafter` is the bundled one, and `models` name an earlier bundled drafter."""
    is_bundled = drafter.metadata.folder.resolve() == BUNDLED_DRAFTER.resolve()
    return is_bundled and models is not None and models.get("drafter") in _ONCE_BUNDLED


def drafter_as_stored(drafter: Drafter, models: Mapping[str, str] | None) -> Drafter:
    """The drafter, kept from being quantised if the stored `models` say that it was not."""
    was_exact = models is not None and models.get(DRAFTERS_WEIGHTS, UNQUANTISED) == UNQUANTISED
    return drafter.replace(exact=True) if was_exact else drafter


def upgraded_identity(
    stored: Mapping[str, str],
    now: Mapping[str, str],
    target: Target,
    drafter: Drafter,
    shapes: Sequence[Shape] = (),
) -> dict[str, str]:
    """Replaces each `stored` digest that is format 1's for these models with the one in `now`."""
    then = format_1.pair_digests(target, drafter)
    then["shapes"] = format_1.digest_of(jax.tree.leaves(shapes))
    parts = {"weights": UNQUANTISED, DRAFTERS_WEIGHTS: UNQUANTISED, **stored}
    return {part: now[part] if own == then.get(part) else own for part, own in parts.items()}


def verify_recording(header: Header, content: str, states: Iterable[Iterable[Any]]) -> None:
    """Raises `DamagedError` unless a recording has the right checksum for its format."""
    header.verify(content)
    if header.checksum:
        return
    stored, crc = header.metadata["crc32"], zlib.crc32(content.encode())
    for tensor in map(np.asarray, itertools.chain(*states)):
        crc = zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.tobytes(), crc)
    if stored != str(crc):
        raise DamagedError("its checksum is wrong")


def outdated_settings(models: Mapping[str, str] | None) -> tuple[str, ...]:
    """The settings in which a recorded answer may differ from today's by no fault of the user's.

    Earlier releases tokenised some prompts differently, gave all copies of a prompt the same
    sample, and knew fewer stop tokens. Such an answer is recorded again instead of being refused.
    """
    is_earlier = models is not None and TOKENIZER not in models
    return ("prompt", "sample", "stop_ids") if is_earlier else ()


def open_experiment(folder: Path, drafters: Mapping[str, Drafter]) -> dict[str, Drafter]:
    """Prepares a folder that may hold an experiment, and returns the drafters to go on with.

    Results of an earlier bundled drafter are moved aside, since the rounds of two drafters must
    not be summed. Earlier releases measured one drafter at a time, whose name here is empty.
    """
    drafters, manifest = dict(drafters), folder / "experiment.json"
    if manifest.exists() and "" in drafters and jax.process_index() == 0:
        _, stored = read_manifest(folder, "experiment", EXPERIMENT_VERSION)
        if replaces_stored_drafter(drafters[""], stored.get("models")):
            name = f"{folder.resolve().name}-earlier-drafter"
            names = (name + f"-{number}" * (number > 1) for number in itertools.count(1))
            aside = next(
                path for path in map(folder.resolve().with_name, names) if not path.exists()
            )
            with locked(folder):
                folder.rename(aside)
            log.warning("measuring again with the new bundled drafter; the old results: %s", aside)
    if not manifest.exists():
        return drafters
    version, stored = read_manifest(folder, "experiment", EXPERIMENT_VERSION)
    if "" in drafters:
        drafters[""] = drafter_as_stored(drafters[""], stored.get("models"))
    if version < EXPERIMENT_VERSION:
        log.warning("%s has timings of an earlier release; for today's, use a new folder", folder)
    return drafters


def claim_experiment(
    folder: Path,
    settings: Mapping[str, Any],
    inputs: Collection[str],
    defaults: Mapping[str, Any],
    target: Target,
    drafter: Drafter,
    shapes: Sequence[Shape],
) -> None:
    """`claim_folder` for an experiment of any format.

    Args:
        inputs: The keys of `settings` that earlier releases did not store.
    """

    def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
        models = upgraded_identity(stored["models"], settings["models"], target, drafter, shapes)
        versions = {k: v for k, v in stored["environment"].items() if k != "ddtree-jax"}
        # The drafter goes by its digest, since the one that was bundled then has another path now.
        return stored | {"environment": versions, "models": models, "drafter": settings["drafter"]}

    if (folder / "experiment.json").exists():
        _, stored = read_manifest(folder, "experiment", EXPERIMENT_VERSION)
        if TOKENIZER not in stored:
            # That release read some prompt rows differently, so its answers are checked instead.
            settings = {k: v for k, v in settings.items() if k != "prompts" and k not in inputs}
    claim_folder(folder, "experiment", EXPERIMENT_VERSION, settings, defaults, upgrade)


def parts_have_checksums(manifest: Mapping[str, Any]) -> bool:
    return bool(manifest["version"] > 1)
