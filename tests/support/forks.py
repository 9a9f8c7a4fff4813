"""Child processes that fork from a server, which has spent the ten seconds of imports once.

The server holds only other projects' libraries, so a child imports `visp_trl` afresh, from where it chooses. A test of
what those libraries do or read as they are imported needs `subprocess`.
"""

import gc
import multiprocessing
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "transformers.trainer",
        "transformers.models.bart.modeling_bart",
        "trl",
        "matplotlib.figure",
        "sklearn.feature_extraction.text",
        "rouge_score.rouge_scorer",
    ]
)


def start(function, *arguments, log, **variables):
    """Call a function in a child, which has these further environment variables and prints to `log`."""
    child = _CONTEXT.Process(target=_child, args=(function, arguments, log, os.environ | variables))
    child.start()
    return child


def exit_status(child, seconds=300):
    """A child that hangs is killed, and has no status."""
    child.join(seconds)
    status = child.exitcode
    child.kill()
    return status


def run_python(code, folder):
    """As `python -c` in that folder. The code must succeed, and all that it printed is returned."""
    with TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        status = exit_status(start(_execute, code, folder, log=log))
        printed = log.read_text(encoding="utf-8")
    assert status == 0, printed[-4000:]
    return printed


def _child(function, arguments, log, environment):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = sys.stderr = Path(log).open("w", buffering=1, encoding="utf-8")  # noqa: SIM115
    function(*arguments)


def _execute(code, folder):
    assert "visp_trl" not in sys.modules
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    exec(code, {"__name__": "__main__"})
