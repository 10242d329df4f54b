"""`ddtree train`."""

import contextlib
import dataclasses
import itertools
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import UseAppendAction, arg

from ddtree_jax.cli.console import Code, Count, Model, parse_mesh, say, start_jax, write
from ddtree_jax.errors import InputError

if TYPE_CHECKING:
    from ddtree_jax.training import Recipe


@dataclasses.dataclass(frozen=True)
class Train:
    """Generate the target's completions for some prompts, and train a drafter on them.

    Attributes:
        output: The run's folder. Running the same command again resumes from its last checkpoint.
        recipe: A TOML file of settings, which the other flags override.
        target: The model to draft for. If left out, SmolLM2-135M-Instruct.
        target_kind: The function that declares a target whose family is not built in.
        prompts: Files of prompts or conversations, or hub:NAME[:CONFIG][@SPLIT].
        field: The key or column of those files that holds the prompt.
        steps: The number of optimiser steps.
        minutes: Finish in about this time, using fewer prompts and steps if necessary.
        seed: The random seed for the initial weights and the batches.
        set: Override keys of the recipe, as in --set drafter.layers=3 loss.weights=decay.
        mesh: The number of data-parallel devices, and of devices that the target is sharded over.
        track: Also send the metrics to TensorBoard or to Weights & Biases.
        no_fit: Skip the last stage, which fits the tree shapes to the drafter as `ddtree fit` does.
        dry_run: Only compile the training step, without weights, and print its memory on each
            device.
    """

    output: Annotated[Path | None, arg(metavar="FOLDER")] = None
    recipe: Annotated[Path | None, arg(metavar="FILE")] = None
    target: Model = None
    target_kind: Code = None
    prompts: Annotated[tuple[str, ...], arg(metavar="FILE ...")] = ()
    field: Annotated[str | None, arg(metavar="NAME")] = None
    steps: Count = None
    minutes: Annotated[float | None, arg(metavar="N")] = None
    seed: Count = None
    set: UseAppendAction[Annotated[tuple[tuple[str, ...], ...], arg(metavar="KEY=VALUE ...")]] = ()
    mesh: Annotated[str, arg(metavar="DATA,MODEL")] = "1,1"
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    no_fit: bool = False
    dry_run: bool = False

    def run(self) -> int:
        mesh = parse_mesh(self.mesh)
        if self.output is None and not self.dry_run:
            raise InputError("the run needs a folder; give --output FOLDER")
        overrides = self._overrides()
        start_jax()
        if self.dry_run:
            _simulate_devices(mesh[0] * mesh[1])
        from ddtree_jax.training import read_recipe, train

        recipe = read_recipe(self.recipe, **overrides)
        if self.dry_run or self.output is None:
            _print_memory(recipe, mesh)
        else:
            options: dict[str, Any] = {"minutes": self.minutes, "fit": not self.no_fit}
            write(f"{train(recipe, self.output, mesh=mesh, trackers=self.track, **options)}\n")
        return 0

    def _overrides(self) -> dict[str, Any]:
        names = ("target", "target_kind", "field", "steps", "seed")
        flags = {name: getattr(self, name) for name in names}
        overrides = flags | {"prompts": self.prompts or None}
        for setting in itertools.chain(*self.set):
            key, equals, text = (part.strip() for part in setting.partition("="))
            if not (key and equals):
                raise InputError(f"--set cannot take {setting!r}; write KEY=VALUE")
            if overrides.get(key) is not None:
                raise InputError(f"{key} is given twice; keep one")
            try:
                overrides[key] = tomllib.loads(f"value = {text}")["value"]
            except tomllib.TOMLDecodeError:
                overrides[key] = text  # Text needs no quotes.
        return overrides


def _simulate_devices(count: int) -> None:
    """Asks JAX for `count` CPU devices, which it uses if it finds no accelerator.

    It has no effect once JAX has started.
    """
    import jax

    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(max(count, 1), 1024))


def _print_memory(recipe: "Recipe", mesh: tuple[int, int]) -> None:
    from ddtree_jax.training.sizing import step_memory

    memory = step_memory(recipe, mesh)
    parts = {
        "target": memory.target,
        "drafter and optimiser": memory.state,
        "batch": memory.batch,
        "temporary": memory.temporary,
        "on each device": memory.total,
    }
    for name, size in parts.items():
        write(f"{name:<22}{size / 2**30:8.2f} GiB\n")
    if memory.available is None:
        say("Compiled for the CPU; a GPU's temporary memory will differ.")
    elif memory.total > memory.available:
        raise InputError(
            f"that exceeds a device's {memory.available / 2**30:.1f} GiB; lower batch.rows or "
            "batch.anchors, set optimiser.rematerialise, or use a larger mesh"
        )
