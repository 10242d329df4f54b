"""`ddtree figures`, on stored results."""

import csv
import json
import re
from pathlib import Path

import pytest

from ddtree_jax.cli import main
from ddtree_jax.paper.pictures import pictures
from ddtree_jax.paper.runs import read_run
from ddtree_jax.plots.comparisons import Bar, bars

RESULTS = Path(__file__).parents[1] / "fixtures/stored/figures"
ODD = r"_a$x^$ & 5% |\input{x}<b>"


def figures(folder, *words):
    return main(["figures", *map(str, words), "--output", str(folder)])


def edited(source, path, change):
    stored = json.loads((RESULTS / source).read_text())
    change(stored)
    path.write_text(json.dumps(stored))
    return path


def test_every_kind_in_every_format_and_no_file_is_overwritten(tmp_path, capsys):
    inputs = [RESULTS / "eval", RESULTS / "ablate.json", RESULTS / "load.json"]
    assert figures(tmp_path, *inputs, "--formats", "pdf", "md", "tex", "csv") == 0
    plots = {f"{name}.pdf" for name in ("eval-tau", "eval-speed-up", "ablate", "load")}
    tables = {f"{kind}.{x}" for kind in ("eval", "ablate", "load") for x in ("md", "tex", "csv")}
    assert {path.name for path in tmp_path.iterdir()} == plots | tables
    assert b"/Type3" not in (tmp_path / "load.pdf").read_bytes()
    assert figures(tmp_path, inputs[1], "--formats", "png", "md") == 2
    assert "exists already" in capsys.readouterr().err
    assert not (tmp_path / "ablate.png").exists()


def test_only_the_chosen_methods_are_shown(tmp_path):
    def methods(name, *flags):
        assert figures(tmp_path / name, RESULTS / "load.json", "--formats", "csv", *flags) == 0
        with (tmp_path / name / "load.csv").open() as file:
            return {row["method"] for row in csv.DictReader(file)}

    first, _, *_ = sorted(methods("all"))
    assert methods("one", "--methods", first) == {first}


def test_runs_stand_side_by_side_with_their_settings_and_their_names_escaped(tmp_path):
    def change(stored):
        stored["experiment"]["top_k"] = 5
        stored["results"][1] |= {"drafter": "=mine", "tau": {"value": 2.5, "low": 2, "high": 3.126}}

    other, out = edited("eval/results.json", tmp_path / "other.json", change), tmp_path / "out"
    formats = ("--formats", "md", "tex", "csv", "svg")
    assert figures(out, RESULTS / "eval", other, "--labels", "old", ODD, *formats) == 0
    markdown, latex = ((out / f"eval.{x}").read_text() for x in ("md", "tex"))
    assert "2.50 (2.00 to 3.13)" in markdown
    assert "$2.50_{2.00}^{3.13}$" in latex
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()[:-2]}) == 1
    assert re.search(r"Settings: .*dtype float32.*\\<b\\>: top k 5\.$", markdown)
    assert r"\_a\$x\textasciicircum{}\$ \& 5\% \textbar{}\textbackslash{}input\{x\}" in latex
    rows = list(csv.DictReader((out / "eval.csv").read_text().splitlines()))
    [mine] = [row for row in rows if row["method"].startswith("'=mine")]
    assert (mine["run"], mine["tau high"], mine["top k"]) == (ODD, "3.126", "5")


def test_the_plots_hold_the_stored_figures_and_their_intervals():
    def drawn(name):
        path = RESULTS / name
        return json.loads(path.read_text()), next(pictures([read_run(path, "")]))[1].axes[0]

    stored, axes = drawn("eval/results.json")
    taus = [r["tau"] for r in stored["results"] if r["budget"] and not r["temperature"]]
    assert [bar.get_height() for bar in axes.patches] == [tau["value"] for tau in taus]
    ends = [y for whisker in axes.collections for _, y in whisker.get_segments()[0]]
    assert ends == pytest.approx([tau[end] for tau in taus for end in ("low", "high")])

    stored, axes = drawn("ablate.json")
    own = [row["tau"] for row in stored["rows"] if row["shape"] == stored["rows"][0]["shape"]]
    band = sorted(set(axes.collections[0].get_paths()[0].vertices[:, 1]))
    assert band == pytest.approx(sorted({tau[end] for tau in own for end in ("low", "high")}))

    stored, axes = drawn("load.json")
    own = [row for row in stored["load"] if row["method"] == "plain"]
    waits, speeds = axes.lines[0].get_data()
    assert list(waits) == [1e3 * row["seconds_per_token"]["value"] for row in own]
    assert list(speeds) == [row["tokens_per_second"]["value"] for row in own]


def test_a_panel_leaves_no_gap_for_a_method_that_only_another_has():
    names = [("greedy", "chain"), ("greedy", "ngram"), ("hot", "chain"), ("hot", "noise-aware")]
    figure = bars([Bar(panel, "set", method, "", (2, 1, 3)) for panel, method in names], "tau")
    for left, right in (axes.patches for axes in figure.axes):
        assert [left.get_x() + left.get_width(), right.get_x()] == pytest.approx([0, 0])


def test_a_load_test_that_was_stored_as_a_list(tmp_path):
    row = {"batch": 2, "policy": "plain", "decode": 9, "overall": 7.0}
    path = tmp_path / "load.json"
    path.write_text(json.dumps([row | {"first_token": [1, 2], "between_tokens": [0.25, 1]}]))
    figures = read_run(path, "").rows[2, "plain"]
    assert [x.value for x in figures.values()] == [7, 250, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored.update(version=99), "upgrade"),
        (lambda stored: stored["rows"][0].pop("tau"), "no whole results"),
        (lambda stored: stored["rows"][0].update(tau="2"), "no whole results"),
        (lambda stored: stored.clear(), "no whole results"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused(change, cause, tmp_path, capsys):
    assert figures(tmp_path / "out", edited("ablate.json", tmp_path / "x.json", change)) == 2
    assert cause in capsys.readouterr().err
