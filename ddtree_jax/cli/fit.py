"""`ddtree fit`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import OmitArgPrefixes, arg

from ddtree_jax.cli.console import check_new, start_jax, write
from ddtree_jax.cli.pair import Pair, Wording
from ddtree_jax.errors import InputError

if TYPE_CHECKING:
    from ddtree_jax.targets.target import Target
    from ddtree_jax.training import Document


@dataclasses.dataclass(frozen=True)
class Fit:
    """Fit the ngram and noise-aware shapes to a drafter, which then uses them by default.

    Attributes:
        prompts: Prompts that the drafter was not trained on, and that you will not report on.
        field: The key or column of that file that holds the prompt.
        count: How many of them. Each is answered greedily and at temperature 1.
        corpus: A training run, or its corpus folder, whose n-grams are counted.
        megabytes: The most room for those counts.
        shortlist: Let these shapes draft only the drafter's frequent tokens, which is cheaper.
        max_new_tokens: Of each answer.
        batch_size: Rows decoded together.
        recordings: A folder that keeps the answers, so that another run need not make them.
        overwrite: Replace the weights that the drafter has.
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
        start_jax()
        from ddtree_jax.drafters.loading import SHAPES_FILE
        from ddtree_jax.engine.shaping import write_fitted
        from ddtree_jax.evaluation import fit, record
        from ddtree_jax.evaluation.data_sets import read_data_set

        path = Path(self.models.drafter).expanduser() / SHAPES_FILE
        if not path.exists():
            check_new(path)
        elif not self.overwrite:
            raise InputError(f"{path} exists already; replace it with --overwrite")
        prompts = [row.prompt for row in read_data_set(self.prompts, self.count, self.field)]
        target, drafter = self.models.load()
        if self.shortlist and not drafter.metadata.shortlist:
            raise InputError("this drafter has no shortlist; leave out --shortlist")
        corpus = list(_documents(self.corpus, target)) if self.corpus else []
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
        fitted = fit(target, drafter, recordings, corpus, entries=entries, shortlist=self.shortlist)
        write_fitted(path, fitted)
        write(f"{path}\n")
        return 0


def _documents(folder: Path, target: "Target") -> Iterator["Document"]:
    import numpy as np

    from ddtree_jax.files.storage import read_manifest
    from ddtree_jax.targets.tokenizer import tokenizer_identity
    from ddtree_jax.training.corpus import CORPUS_VERSION, Document, read_part

    folder = folder / "corpus" if (folder / "corpus").is_dir() else folder
    _, made_with = read_manifest(folder, "corpus", CORPUS_VERSION)
    if made_with.get("tokenizer") != tokenizer_identity(target.tokenizer):
        raise InputError(f"{folder} was made with another tokenizer; use this target's own corpus")
    for shard in sorted(folder.glob("*.safetensors")):
        ends = read_part(shard, "lengths").cumsum()[:-1]
        columns = (np.split(read_part(shard, name), ends) for name in ("tokens", "is_answer"))
        yield from map(Document, *columns)
