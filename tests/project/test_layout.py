"""The tests mirror the package, say their subjects, and do not lean on one another."""

import ast
from pathlib import Path

from files import ROOT
from layers import PACKAGE, imported_by

TESTS = ROOT / "tests"
TEST_FILES = sorted(TESTS.rglob("test_*.py"))
ALL_FILES = [*TEST_FILES, *TESTS.rglob("conftest.py"), *(TESTS / "support").glob("*.py")]


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def is_quick_test(node):
    is_test = isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    return is_test and "pytest.mark.slow" not in map(ast.unparse, node.decorator_list)


def test_every_folder_of_tests_is_a_folder_of_the_package():
    folders = {path.parent.relative_to(TESTS) for path in TEST_FILES}
    assert {folder for folder in folders if not (PACKAGE / folder).is_dir()} == {Path("project")}


def test_every_package_has_a_quick_test():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    covered = {path.relative_to(TESTS).parts[0] for path in TEST_FILES if any(map(is_quick_test, parsed(path).body))}
    assert packages - covered == set()


def test_every_file_says_its_subject():
    assert [path for path in ALL_FILES if not ast.get_docstring(parsed(path))] == []


def test_no_test_module_is_imported():
    imports = [(path, name) for path in ALL_FILES for name in imported_by(path)]
    assert [(path, name) for path, name in imports if name.startswith(("test_", "tests.", "conftest"))] == []


def test_the_files_of_earlier_releases_serve_only_the_tests_of_migrations():
    users = {path for path in ALL_FILES if "fixtures/" in path.read_text(encoding="utf-8")} - {Path(__file__)}
    assert {path.parent for path in users} == {TESTS / "migrations"}
