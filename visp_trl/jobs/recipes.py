"""Run a user's recipe file inside another command, which gives it its settings and watches it call the stages."""

import runpy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl.errors import UserError
from visp_trl.scopes import set_to

Driver = Callable[[Callable[..., object], type | None], None]
"""Takes what a recipe gave `run_recipe`: its job, and the class of its options."""


class Watcher(NamedTuple):
    """Hears of each step of a run before it starts, and may end the recipe by raising `Leave`."""

    hear: Callable[..., None]
    """Takes the step's name, the `Run`, and as keywords what the recipe gave that step."""
    is_rehearsal: bool = False
    """If so, `open_run` makes its checks and writes nothing. The watcher must leave before SFT."""
    extracts_all: bool = True
    """Whether every row gets its OCR text, caption and objects."""


class Leave(BaseException):
    """Ends a recipe early. It is no `Exception`, so the recipe's own handlers let it pass."""


driver: ContextVar[Driver | None] = ContextVar("driver", default=None)
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def announce(step: str, run: object, **given: Any) -> None:
    """Tell the watcher, if there is one, that the recipe has come to this step."""
    if watching := watcher.get():
        watching.hear(step, run, **given)


def is_rehearsal() -> bool:
    """Whether the recipe is only being tried, so that nothing may be trained or written."""
    return bool((watching := watcher.get()) and watching.is_rehearsal)


def options_class_of(path: Path) -> type | None:
    """The dataclass of a recipe's own flags, if it has one."""
    found: list[type | None] = []
    execute(path, lambda _, options: found.append(options))
    return found[0]


def execute(path: Path, drive: Driver) -> None:
    """Run the file as a script, with `drive` in place of its `run_recipe`.

    The file and the modules beside it are read anew each time, so no run gets what another has trained.
    """
    if not path.is_file():
        raise UserError(f"--recipe {path} is not a file. Start from a copy of recipes/sft_then_ppo.py.")
    folder, loaded, arguments = path.resolve().parent, set(sys.modules), sys.argv

    def drive_and_leave(job: Callable[..., object], options: type | None) -> None:
        drive(job, options)
        raise Leave

    sys.argv = [str(path)]
    sys.path.insert(0, str(folder))
    try:
        with set_to(driver, drive_and_leave):
            runpy.run_path(str(path.resolve()), run_name="__main__")
    except Leave:
        return
    finally:
        sys.argv = arguments
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:  # its rewards score the runs later, and may import only then
            sys.path.append(str(folder))
        for name in sys.modules.keys() - loaded:
            top, file = name.partition(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "")
            if top != "visp_trl" and (file == folder / f"{top}.py" or file.is_relative_to(folder / top)):
                del sys.modules[name]
    raise UserError(f"{path} never calls `run_recipe`. End it with run_recipe(job), as recipes/sft_then_ppo.py does.")
