"""`ddtree train`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ddtree_jax.cli.console import Count, Model, parse_mesh, start_jax, write


@dataclasses.dataclass(frozen=True)
class Train:
    """Have the target answer prompts, and train a drafter on the answers.

    Attributes:
        output: The run's folder. The same command again goes on from its last checkpoint.
        recipe: A TOML file of settings, which the other flags override.
        target: The model to draft for; SmolLM2-135M-Instruct if left out.
        prompts: Files of prompts or conversations.
        field: The key or column of those files that holds the prompt.
        steps: How many updates to make.
        seed: Fixes the first weights and the batches.
        mesh: How many devices split the rows, and how many split the target.
    """

    output: Annotated[Path, arg(metavar="FOLDER")]
    recipe: Annotated[Path | None, arg(metavar="FILE")] = None
    target: Model = None
    prompts: Annotated[tuple[str, ...], arg(metavar="FILE ...")] = ()
    field: Annotated[str | None, arg(metavar="NAME")] = None
    steps: Count = None
    seed: Count = None
    mesh: Annotated[str, arg(metavar="DATA,MODEL")] = "1,1"

    def run(self) -> int:
        mesh = parse_mesh(self.mesh)
        start_jax()
        from ddtree_jax.training import read_recipe, train

        flags = {name: getattr(self, name) for name in ("target", "field", "steps", "seed")}
        recipe = read_recipe(self.recipe, prompts=self.prompts or None, **flags)
        write(f"{train(recipe, self.output, mesh=mesh)}\n")
        return 0
