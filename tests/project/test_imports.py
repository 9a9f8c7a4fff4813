"""Imports go one way, and nothing outside `policies/` knows a family."""

import ast

from files import ROOT

LAYERS = [
    {"cli"},
    {"experiments", "serving"},
    {"pipeline"},
    {"trainers", "evaluation", "hub", "preparation", "preferences"},
    {"generation", "scoring"},
    {"policies", "detector", "context"},
    {"engine"},
    {"models", "losses", "data"},
    {"settings", "errors", "storage", "runtime", "outputs", "partial_output", "damage", "gpu_support"},
]


def imports():
    """(importing file, imported module), as parts under the package."""
    for path in (ROOT / "visp_trl").rglob("*.py"):
        own = path.relative_to(ROOT / "visp_trl").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                    assert name[0] not in ("recipes", "rewards")
                    if name[0] == "visp_trl" and name[1:] != ["__version__"] and not own[0].startswith("__"):
                        yield own, tuple(name[1:])


def test_no_module_imports_a_higher_layer():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names}
    found = list(imports())
    assert len(found) > 300
    assert [(own, other) for own, other in found if depth[other[0]] < depth[own[0]]] == []


def test_only_the_loaders_know_a_family():
    families = {("policies", "visp"), ("policies", "vlm")}
    knowing = {own[:2] for own, other in imports() if other[:2] in families and own[:2] != other[:2]}
    assert knowing == {("policies", "loading"), ("policies", "scorer")}
