"""In a process of its own, since it drops every compiled program."""

import subprocess
import sys

import pytest

PROGRAM = """
import pathlib, sys
import ddtree_jax as dd
from ddtree_jax.engine import mappings
from tests import toys

def answer(**settings):
    engine.submit(dd.Request([1, 2], max_new_tokens=3, **settings))
    while engine.unfinished:
        updates = engine.step()
    return updates[-1].reply.token_ids

engine = dd.Engine(*toys.pair(), tree=dd.BestFirst(2))
wanted, crowded = answer(), mappings._count()
mappings._LIMIT = pathlib.Path(sys.argv[1])
mappings._LIMIT.write_text(str(crowded))
assert answer(temperature=1.0, top_k=1) == wanted  # which needs new programs
assert 0 < mappings._kept < crowded - 100, (mappings._kept, crowded)
assert answer() == wanted
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_an_engine_drops_its_programs_before_the_limit_and_goes_on(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "limit"], check=True)
