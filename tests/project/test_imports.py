"""Imports go down the layers, and each package stays small enough to take in at a glance."""

import subprocess
import sys
from collections import Counter

import pytest
from files import ROOT
from layers import ADDED_TASKS, LAYERS, PACKAGE, depth, imported_by

MAX_MODULES = 15


@pytest.fixture(scope="module")
def imports():
    """(importing module, imported name) for every module but the package's entry points, as `pipeline.stages`."""
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}
    modules = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(paths)}
    return [(module, name) for module, path in modules.items() for name in imported_by(path)]


@pytest.fixture(scope="module")
def internal_imports(imports):
    """Those of the package's own modules, without `visp_trl.` before them."""
    found = [(module, name) for module, name in imports if top(name) == "visp_trl" and name != "visp_trl.__version__"]
    assert len(found) > 300
    return [(module, name.removeprefix("visp_trl.")) for module, name in found]


def top(name, parts=1):
    return ".".join(name.split(".")[:parts])


def test_every_package_has_a_layer():
    names = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("[a-z]*.py")}
    assert names == ADDED_TASKS.union(*LAYERS)


def test_no_module_imports_a_higher_layer(internal_imports):
    assert [(module, name) for module, name in internal_imports if depth(name) < depth(module)] == []


def test_nothing_below_the_sarcasm_task_imports_it(internal_imports):
    importers = {module for module, name in internal_imports if top(name) == "sarcasm"}
    assert {module for module in importers if depth(module) > depth("sarcasm")} == set()


def test_only_the_loaders_know_a_family(internal_imports):
    families = {"policies.visp", "policies.vlm"}
    knowing = {module for module, name in internal_imports if top(name, 2) in families - {top(module, 2)}}
    assert knowing == {"policies.loading", "policies.reward_model"}


def test_the_package_imports_none_of_the_files_that_users_copy(imports):
    assert [(module, name) for module, name in imports if top(name) in ("recipes", "rewards")] == []


@pytest.mark.parametrize("package", ["settings", "jobs"])
def test_the_lowest_packages_import_no_torch(imports, package):
    assert [module for module, name in imports if top(module) == package and top(name) == "torch"] == []
    modules = ", ".join(f"visp_trl.{package}.{path.stem}" for path in (PACKAGE / package).glob("[a-z]*.py"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )


def test_no_package_has_too_many_modules():
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in PACKAGE.rglob("*.py"))
    assert {package: count for package, count in counts.items() if count > MAX_MODULES} == {}
