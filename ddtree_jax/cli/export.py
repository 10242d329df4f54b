"""`ddtree export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from ddtree_jax.cli.console import Code, Count, say, start_jax, write


@dataclasses.dataclass(frozen=True)
class Export:
    """Export a checkpoint of a training run as a drafter, with a model card.

    Attributes:
        folder: The run's folder, as given to `ddtree train --output`. Or a drafter with 8-bit
            weights, to convert it to the format that other programs read.
        output: A new folder for the drafter.
        step: The step of the checkpoint. If left out, the latest.
        target_kind: The function that declares a target whose family is not built in.
        drafter_kind: The class of a custom drafter.
    """

    folder: Positional[Annotated[Path, arg(metavar="RUN")]]
    output: Annotated[Path, arg(metavar="FOLDER")]
    step: Count = None
    target_kind: Code = None
    drafter_kind: Code = None

    def run(self) -> int:
        start_jax()
        from ddtree_jax.drafters.compact import is_compact
        from ddtree_jax.files.storage import reserved
        from ddtree_jax.training.run.export import export, export_compact

        with reserved(self.output):
            if is_compact(self.folder) and self.step is None:
                export_compact(self.folder, self.output)
            else:
                step = export(
                    self.folder, self.output, self.step, self.drafter_kind, self.target_kind
                )
                say(f"Exported step {step}")
        write(f"{self.output}\n")
        return 0
