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
        output: The folder for the results. Running the same command again resumes where it stopped.
        datasets: Prompt files, or any of math500, gsm8k, aime24, aime25, humaneval, mbpp,
            livecodebench, swe-bench, mt-bench and alpaca. NAME=FILE reads a local copy.
        methods: Tree shapes, as for `ddtree generate --shape`; tree means the drafter's default
            shape. If left out, chain and tree.
        budgets: The budgets to try with each tree. If left out, 7 and 15. Give the flag with no
            value to let the engine choose.
        temperatures: The sampling temperatures to try. If left out, 0, which is greedy.
        count: How many prompts to use from each data set. If left out, a whole file, or as many as
            the paper used.
        field: The key or column of a prompt file that holds the prompt.
        target: The model whose output you want. If left out, SmolLM2-135M-Instruct.
        drafter: A drafter trained for the target, a small language model, lookup or mtp. If left
            out, the bundled drafter for the default target, and lookup for any other.
        drafters: Several drafters to compare, instead of --drafter; bundled names the default
            target's drafter.
        target_kind: The function that declares a target whose family is not built in.
        drafter_kind: The class of a custom drafter.
        block_size: Tokens in the drafter's block, counting the root. If left out, the drafter's
            own.
        max_new_tokens: The most tokens to generate for each prompt. If left out, 256.
        top_k: Sample among this many of the most likely tokens.
        top_p: Sample among the most likely tokens whose probabilities add up to this.
        seed: The random seed for sampling.
        system: A system message.
        thinking: Turn on the chat template's thinking mode.
        raw: Do not apply the chat template.
        accept_threshold_single: As for `ddtree generate`, and as in SGLang. Lossy below 1.
        accept_threshold_acc: As for `ddtree generate`, and as in SGLang. Lossy below 1.
        rule: A verification rule of your own, for every method but plain decoding. Lossy.
        dtype: The compute dtype. If left out, float32 on a CPU and bfloat16 elsewhere.
        weights: Quantise the target's weights while loading. By default they stay as in the
            checkpoint.
        batch_size: How many sequences are decoded together. If left out, 1.
        attention: The attention implementation: auto, xla, cpu, sm90, sm100 or sm120.
        mesh: The number of data-parallel devices, and of tensor-parallel devices.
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
    target_kind: Code = None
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
    rule: Code = None
    dtype: Literal["float32", "bfloat16"] | None = None
    weights: Literal["int8"] | None = None
    batch_size: Count = None
    attention: Annotated[str | None, arg(metavar="NAME")] = None
    mesh: Annotated[str | None, arg(metavar="DATA,MODEL")] = None

    def run(self) -> int:
        start_jax()
        from ddtree_jax.evaluation.live.benchmark import default_folder, evaluate
        from ddtree_jax.evaluation.live.experiment import read_experiment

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
