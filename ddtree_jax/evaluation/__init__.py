"""Experiments: record once and replay any shape, measure live decoding, and diagnose a pair."""

from ddtree_jax.engine.trace import read_trace
from ddtree_jax.evaluation.ablation import ablate
from ddtree_jax.evaluation.benchmark import evaluate
from ddtree_jax.evaluation.diagnosis import diagnose
from ddtree_jax.evaluation.experiment import Experiment
from ddtree_jax.evaluation.fitting import fit
from ddtree_jax.evaluation.recording import Recording, record
from ddtree_jax.evaluation.replay import Replay

__all__ = [
    "Experiment",
    "Recording",
    "Replay",
    "ablate",
    "diagnose",
    "evaluate",
    "fit",
    "read_trace",
    "record",
]
