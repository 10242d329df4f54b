"""`ddtree eval`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ddtree_jax.cli.console import Code, Count, Model, Text, say, start_jax, write
from ddtree_jax.cli.pair import Pair

Names = Annotated[tuple[str, ...] | None, arg(metavar="NAME ...")]
Number = Annotated[float | None, arg(metavar="FLOAT")]


@dataclasses.dataclass(frozen=True)
class Evaluate:
    """Measure acceptance and speed by live decoding, against plain decoding.

    Attributes:
        experiment: A TOML file whose keys are these flags' names. The flags override it.
        output: The results' folder. The same command again goes on where it stopped.
        datasets: Prompt files, or of math500, gsm8k, aime24, aime25, humaneval, mbpp,
            livecodebench, swe-bench, mt-bench and alpaca. NAME=FILE reads a local copy.
        methods: Shapes, as for `ddtree generate --shape`; tree is the drafter's default. If left
            out, chain and tree.
        budgets: For each tree; 7 and 15 if left out. With no value, the engine chooses.
        temperatures: 0 if left out.
        count: Prompts from each data set; if left out, a whole file, or as many as in the paper.
        field: The key or column of a prompt file that holds the prompt.
        target: The model whose output is wanted; SmolLM2-135M-Instruct if left out.
        drafter: A drafter for it, a small language model, lookup or mtp. If left out, the bundled
            one for the default target, and lookup for any other.
        drafters: Several to compare, in the place of --drafter; bundled is the default target's.
        drafter_kind: The class of a drafter of your own.
        block_size: The root and the drafts on one path, if not the drafter's own number.
        max_new_tokens: 256 if left out.
        top_k: Sample among this many best tokens.
        top_p: Sample among the best tokens that together have this probability.
        seed: Fixes the sampled tokens.
        system: A system message.
        thinking: Turn the chat template's thinking on.
        raw: Use no chat template.
        accept_threshold_single: SGLang's; lossy below 1.
        accept_threshold_acc: SGLang's; lossy below 1.
        dtype: The arithmetic; float32 on a CPU and bfloat16 elsewhere if left out.
        weights: Quantise the target as it loads; the checkpoint's own, exactly, if left out.
        batch_size: Rows decoded together; 1 if left out.
        attention: auto, xla, cpu, sm90, sm100 or sm120.
        mesh: How many devices split the rows, and how many split the weights.
    """

    experiment: Positional[Annotated[Path | None, arg(metavar="EXPERIMENT")]] = None
    output: Annotated[Path | None, arg(metavar="FOLDER")] = None
    datasets: Names = None
    methods: Names = None
    budgets: Annotated[tuple[int, ...] | None, arg(metavar="N ...")] = None
    temperatures: Annotated[tuple[float, ...] | None, arg(metavar="FLOAT ...")] = None
    count: Count = None
    field: Annotated[str | None, arg(metavar="NAME")] = None
    target: Model = None
    drafter: Model = None
    drafters: Names = None
    drafter_kind: Code = None
    block_size: Count = None
    max_new_tokens: Count = None
    top_k: Count = None
    top_p: Number = None
    seed: Count = None
    system: Text = None
    thinking: bool = False
    raw: bool = False
    accept_threshold_single: Number = None
    accept_threshold_acc: Number = None
    dtype: Literal["float32", "bfloat16"] | None = None
    weights: Literal["int8"] | None = None
    batch_size: Count = None
    attention: Annotated[str | None, arg(metavar="NAME")] = None
    mesh: Annotated[str | None, arg(metavar="DATA,MODEL")] = None

    def run(self) -> int:
        start_jax()
        from ddtree_jax.evaluation.benchmark import default_folder, evaluate
        from ddtree_jax.evaluation.experiment import read_experiment

        flags = {key: value for key, value in vars(self).items() if value is not False}
        del flags["output"]
        experiment = read_experiment(flags.pop("experiment"), **flags)
        pair = dataclasses.replace(Pair.named_by(experiment), block_size=None)
        folder = self.output or default_folder(experiment)
        names = experiment.drafters
        target, drafters = pair.load_several(names) if names else pair.load()
        write(f"{evaluate(target, drafters, experiment, folder)}\n")
        say(f"The results are in {folder}")
        return 0
