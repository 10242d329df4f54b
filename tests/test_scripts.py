"""The scripts use private modules, so a move in the package could break them unseen."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

from tests.pallas.conditions import HAS_KERNELS

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(path for folder in ("eval", "train") for path in (ROOT / folder).rglob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_what_a_script_imports_from_the_package_exists(script):
    if script.parent.name == "gpu" and not HAS_KERNELS:
        pytest.skip("the kernels need jax 0.11.2")
    missing = []
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ddtree_jax"):
            module = importlib.import_module(node.module)
            submodules = {
                each.name for each in pkgutil.iter_modules(vars(module).get("__path__", []))
            }
            names = {alias.name for alias in node.names} - submodules
            missing += [f"{node.module}.{name}" for name in names if not hasattr(module, name)]
    assert not missing
