"""The order of the package's layers, and the imports that a file makes."""

import ast

from files import ROOT

from visp_trl.data.task import TASKS

PACKAGE = ROOT / "visp_trl"
# A module imports only from its own row and those below.
LAYERS = [
    {"cli"},
    {"experiments", "preparation", "serving"},
    {"sarcasm"},
    {"pipeline"},
    {"reward_training"},
    {"reports", "hub"},
    {"trainers"},
    {"evaluation"},
    {"migrations"},
    {"scoring", "generation"},
    {"policies", "context"},
    {"engine"},
    {"models", "losses"},
    {"data"},
    {"jobs", "settings", "errors", "scopes", "storage", "runtime", "launch", "gpu_support"},
]
# A further task's file or folder needs no line here: it stands in the row of `sarcasm`.
ADDED_TASKS = {path.split(":")[0].split(".")[1] for path in TASKS.values() if path.startswith("visp_trl.")}
ADDED_TASKS.difference_update(*LAYERS)


def depth(name):
    """The row of a dotted name within the package, as `pipeline.stages`."""
    parts = name.split(".")
    if parts[0] in ADDED_TASKS:
        return depth("sarcasm")
    if parts[:2] == ["migrations", "formats"]:  # it updates plain dicts, for any module that reads a stored file
        return len(LAYERS) - 1
    return next(row for row, layer in enumerate(LAYERS) if parts[0] in layer)


def imported_by(path):
    """Every dotted name that a file imports, at its top, in a function or for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
