"""`ddtree fit`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import OmitArgPrefixes, arg

from ddtree_jax.cli.console import start_jax, write
from ddtree_jax.cli.pair import Pair, Wording
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import check_new, local_path

if TYPE_CHECKING:
    from ddtree_jax.tree.fitted import Fitted


@dataclasses.dataclass(frozen=True)
class Fit:
    """Fit the ngram and noise-aware shapes to a drafter, which then uses them by default.

    Attributes:
        prompts: Prompts that the drafter was not trained on, and that you will not report on.
        field: The key or column of that file that holds the prompt.
        count: How many of the prompts to use. Each is completed greedily and at temperature 1.
        corpus: A training run, or its corpus folder, whose n-grams are counted. Without it the
            drafter keeps the counts that it has.
        megabytes: The size limit of the n-gram table.
        shortlist: Let these shapes draft only the drafter's frequent tokens, which is cheaper.
        max_new_tokens: The most tokens to generate for each prompt.
        batch_size: How many sequences are decoded together.
        recordings: A folder that stores the completions, so that a later run can reuse them.
        overwrite: Replace the drafter's fitted weights. Those that `ddtree train` wrote are
            replaced without this flag.
    """

    prompts: Annotated[str, arg(metavar="FILE")]
    field: Annotated[str | None, arg(metavar="NAME")] = None
    count: int = 64
    corpus: Annotated[Path | None, arg(metavar="FOLDER")] = None
    megabytes: float = 2.4
    shortlist: bool = False
    max_new_tokens: int = 128
    batch_size: int = 32
    recordings: Annotated[Path | None, arg(metavar="FOLDER")] = None
    overwrite: bool = False
    wording: OmitArgPrefixes[Wording] = dataclasses.field(default_factory=Wording)
    models: OmitArgPrefixes[Pair] = dataclasses.field(default_factory=Pair)

    def run(self) -> int:
        if self.models.drafter is None or not Path(self.models.drafter).expanduser().is_dir():
            raise InputError(
                "the weights are stored beside the drafter, so --drafter must be a folder; copy "
                "one from the hub with `hf download ID --local-dir FOLDER`"
            )
        if not 0 < self.megabytes <= 16:
            raise InputError(f"--megabytes cannot be {self.megabytes}; use above 0 and up to 16")
        if self.recordings:
            local_path(self.recordings)
        start_jax()
        from ddtree_jax.drafters.fitted_file import is_by_training, write_fitted
        from ddtree_jax.drafters.loading import SHAPES_FILE
        from ddtree_jax.evaluation.writers import reserved

        path = Path(self.models.drafter).expanduser() / SHAPES_FILE
        with reserved(path):
            if not path.exists():
                check_new(path)
            elif not (self.overwrite or is_by_training(path)):
                raise InputError(f"{path} exists already; replace it with --overwrite")
            write_fitted(path, self._fitted())
        write(f"{path}\n")
        return 0

    def _fitted(self) -> "Fitted":
        from ddtree_jax.evaluation import fit, record
        from ddtree_jax.evaluation.data_sets import read_data_set
        from ddtree_jax.training.data.corpus import read_documents

        prompts = [row.prompt for row in read_data_set(self.prompts, self.count, self.field)]
        target, drafter = self.models.load()
        corpus = list(read_documents(self.corpus, target)) if self.corpus else []
        recordings = [
            record(
                *(target, drafter, prompts),
                path=self.recordings and self.recordings / f"{name}.recording",
                batch_size=self.batch_size,
                max_new_tokens=self.max_new_tokens,
                temperature=temperature,
                **vars(self.wording),
            )
            for name, temperature in (("greedy", 0.0), ("sampled", 1.0))
        ]
        entries = int(self.megabytes * 1e6 / 2)
        return fit(target, drafter, recordings, corpus, entries=entries, shortlist=self.shortlist)
