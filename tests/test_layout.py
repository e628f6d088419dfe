"""The shape of the source tree. `.importlinter` holds the rules for imports."""

import ast
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAX_FILES = 15
SOURCES = [
    path.relative_to(ROOT)
    for top in ("kernels", "services", "shared")
    for path in sorted((ROOT / top).rglob("*.py"))
]


def test_no_source_folder_has_more_than_15_files():
    counts = Counter(str(path.parent) for path in SOURCES if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_pyproject_names_every_source_folder_as_a_package():
    named = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(["sluice", *path.parent.parts]) for path in SOURCES}
    assert folders - set(named) == {"sluice.services.entry"}  # which is installed as `sluice`


def test_all_that_the_quick_suite_names_exists():
    lines = (ROOT / "tests" / "quick.txt").read_text().splitlines()
    for line in (line for line in lines if line and not line.startswith("#")):
        path, _, test = line.removeprefix("--ignore=").partition("::")
        assert (ROOT / path).exists(), line
        assert not test or f"def {test}(" in (ROOT / path).read_text(), line
