"""What the distribution declares matches its source. `.ci/installs` tries real installs."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
ROOTS = [ROOT / folder for folder in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
# Where a distribution is not named after its module.
DISTRIBUTIONS = {
    "PIL": "pillow",
    "faiss": "faiss-cpu",
    "google.protobuf": "protobuf",
    "google.rpc": "googleapis-common-protos",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "sklearn": "scikit-learn",
}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_dependencies_are_exactly_what_the_source_imports():
    modules = [module.split(".") for root in ROOTS for path in root.rglob("*.py") for module in imported_modules(path)]
    tops = {".".join(parts[: 2 if parts[0] == "google" else 1]) for parts in modules}
    imported = {DISTRIBUTIONS.get(top, top.replace("_", "-")) for top in tops - sys.stdlib_module_names - {"nearvote"}}
    project, extras = PYPROJECT["project"], PYPROJECT["project"]["optional-dependencies"]
    declared = {Requirement(line).name for line in project["dependencies"] + extras["encoders"] + extras["ray"]}
    assert imported - {"torchvision"} == declared  # which is only imported where something else has installed it


def test_each_dependency_has_one_floor_for_the_lowest_install_to_take():
    for line in PYPROJECT["project"]["dependencies"]:
        assert [bound.operator for bound in Requirement(line).specifier] == [">="], line


@pytest.mark.parametrize("root", ROOTS, ids=lambda root: root.parent.name)
def test_a_root_holds_only_typed_packages_under_the_import_contracts(root):
    assert not list(root.glob("*.py")), "An __init__.py here would hide the other roots."
    for package in (path.parent for path in root.glob("*/__init__.py")):
        assert (package / "py.typed").exists()
        assert f"nearvote.{package.name}" in PYPROJECT["tool"]["importlinter"]["root_packages"]
