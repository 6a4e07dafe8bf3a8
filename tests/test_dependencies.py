"""pyproject.toml declares what the package imports, with bounds that install and work."""

import ast
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"]]
DISTRIBUTIONS = {"google": "protobuf", "PIL": "pillow"}
"""By the name under which each is imported, where that differs."""


def imported(statements):
    names = set()
    for node in statements:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"exact8"}
    return {DISTRIBUTIONS.get(name, name) for name in packages}


def allowed(name, **machine):
    applying = [each for each in REQUIRED if each.name == name and (not each.marker or each.marker.evaluate(machine))]
    return SpecifierSet(",".join(str(each.specifier) for each in applying))


def test_every_import_is_declared():
    """An extra may be imported only inside a function or under a condition."""
    required = {each.name for each in REQUIRED}
    extras = {Requirement(line).name for lines in PROJECT["optional-dependencies"].values() for line in lines}
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "src").rglob("*.py")]
    assert imported(node for tree in trees for node in tree.body) - required == set()
    anywhere = imported(node for tree in trees for node in ast.walk(tree))
    assert anywhere - required - extras == set()
    assert required - anywhere == set()


@pytest.mark.parametrize("name", sorted({each.name for each in REQUIRED}))
def test_each_dependency_has_a_lower_bound_that_the_installed_one_meets(name):
    assert ">=" in {each.operator for each in allowed(name)}
    assert allowed(name).contains(importlib.metadata.version(name), prereleases=True)


def test_typer_is_one_that_works_with_recent_click():
    assert list(allowed("typer").filter(["0.15.4", "0.16.1", "0.17.5", "0.18.0"])) == ["0.18.0"]


@pytest.mark.parametrize(
    ("system", "processor", "newest"),
    [("darwin", "x86_64", "0.45.1"), ("darwin", "arm64", "0.50.0"), ("linux", "x86_64", "0.50.0")],
)
def test_an_intel_mac_gets_the_last_llvmlite_that_has_a_wheel(system, processor, newest):
    versions = allowed("llvmlite", sys_platform=system, platform_machine=processor)
    assert max(versions.filter(["0.44.0", "0.45.1", "0.46.0", "0.50.0"])) == newest
