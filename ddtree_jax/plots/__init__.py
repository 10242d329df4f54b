"""Figures, through matplotlib. Trees and answers draw themselves, and need nothing from here."""

from ddtree_jax.plots.charts import Curves, Point, budget_curves, round_lengths, training_curves
from ddtree_jax.plots.style import save

__all__ = ["Curves", "Point", "budget_curves", "round_lengths", "save", "training_curves"]
