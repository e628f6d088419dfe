"""Every benchmark and example imports, and so does all that its functions take from this project.

Those that import PyTorch at the top are skipped without it. CI runs them with --torch-cpu.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(
    f"{top}.{path.stem}" for top in ("benchmarks", "examples") for path in ROOT.glob(f"{top}/*.py")
)
# In another process, as importing Triton here would keep later tests from its interpreter.
IMPORT_EACH = """
import ast, importlib, inspect, json, sys, traceback
sys.path.append("benchmarks")  # those that are run by path import their neighbours by name
errors = {}
for name in sys.argv[1:]:
    try:
        for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(name)))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("sluice.", "tests.")):
                exec(ast.unparse(node), {})
    except Exception:
        errors[name] = traceback.format_exc()
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def errors():
    command = [sys.executable, "-c", IMPORT_EACH, *SCRIPTS]
    return json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_imports(errors, pytestconfig, name):
    error = errors.get(name, "")
    if error.endswith("No module named 'torch'\n") and not pytestconfig.option.torch_cpu:
        pytest.skip("it needs PyTorch")
    if name == "examples.grpo" and not find_spec("trl"):
        pytest.skip("it needs TRL, with which tests/clients/test_rl_trainers.py runs it whole")
    assert not error, error


def test_the_schedulers_runs():
    """It builds the messages of a worker itself, so an import does not show that it works."""
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.scheduler"], cwd=ROOT)
    assert b"commit: median" in output
