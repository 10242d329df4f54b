"""The last step of each bundled run: counts n-grams, softens the scores, and quantises."""

import dataclasses
from pathlib import Path

import numpy as np
import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.drafters.compact import COMPACT_FILE, write_compact
from ddtree_jax.drafters.config import OUR_KEY
from ddtree_jax.drafters.fitted_file import fitted_of, write_fitted
from ddtree_jax.drafters.loading import SHAPES_FILE
from ddtree_jax.evaluation.recorded.fitting import starting_shapes
from ddtree_jax.files.storage import read_json, write_json
from ddtree_jax.files.tensors import read_header
from ddtree_jax.layers.checkpoint import WEIGHTS_FILE
from ddtree_jax.training.data.corpus import read_documents
from ddtree_jax.tree.ngrams import Counts


@dataclasses.dataclass(frozen=True)
class Finish:
    """Makes a trained DFlash2 drafter ready to be bundled.

    Attributes:
        corpus: The folder of its corpus. Its n-grams are added to any that the drafter has.
        kind: Its class, as `FILE.py:NAME`, if that is not built in.
        megabytes: The size of the table of n-gram counts.
        shortlist: How many of the answers' most frequent tokens are listed.
        temperature: Divides all scores, since a softmax over only the candidates is overconfident.
    """

    drafter: Path
    corpus: Path
    output: Path
    kind: str | None = None
    megabytes: float = 6
    shortlist: int = 8192
    temperature: float = 1.15

    def run(self) -> None:
        config = read_json(self.drafter / "config.json")
        target = dd.load_target()
        documents = read_documents(self.corpus, target)
        if (self.drafter / SHAPES_FILE).exists():
            fitted = fitted_of(dd.load_drafter(self.drafter, target, kind=self.kind))
            assert fitted.counts is not None
            counts = fitted.counts.grown(int(self.megabytes * 5e5)).plus(documents)
        else:
            counts = Counts.of(documents, int(self.megabytes * 5e5))
            fitted = starting_shapes(counts, shortlist=True)
        write_fitted(self.output / SHAPES_FILE, fitted.replace(counts=counts), by_training=True)
        frequent = np.argsort(-counts.of_tokens(config["vocab_size"]), kind="stable")[
            : self.shortlist
        ]
        config[OUR_KEY] |= {"kind": "dflash2", "shortlist": sorted(frequent.tolist())}
        stored = read_header(self.drafter / WEIGHTS_FILE).on_disk()
        tensors = {name: np.asarray(values) for name, values in stored.items()}
        # Both the logits and the selector's scores are linear in the final states.
        norm = tensors["norm.weight"]
        tensors["norm.weight"] = (norm / self.temperature).astype(norm.dtype)
        write_compact(self.output / COMPACT_FILE, tensors)
        write_json(self.output / "config.json", config)


if __name__ == "__main__":
    with console.report():
        tyro.cli(Finish).run()
