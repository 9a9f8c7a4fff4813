"""The `visp` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from visp_trl.cli.options import given_flags, quiet_libraries
from visp_trl.cli.parser import parse
from visp_trl.errors import Interrupted, UserError, failed_write
from visp_trl.jobs.recipes import driver
from visp_trl.settings.loading import flat_fields
from visp_trl.settings.recipe_options import load_with_options, option_fields


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `visp` command on `argv`, by default the command line."""
    with _clean_errors():
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        _show_log()
        arguments.run(arguments)


def run_recipe(job: Callable[..., object], argv: Sequence[str] | None = None, *, options: type | None = None) -> None:
    """Run a recipe as a command, with the flags, the log and the error messages of `visp train`.

    Args:
        job: The recipe. It is called with the `Settings` that the flags give, except under --dry_run.
        argv: The flags. By default those on the command line.
        options: A dataclass whose fields are further flags and YAML keys, and are stored with the run. The job is
            then called as `job(settings, options)`, with an instance of it.

    Example:
        ```python
        def job(settings):
            with open_run(settings) as run:
                train_sft(run)
                export_model(run)


        run_recipe(job)
        ```
    """
    if drive := driver.get():  # `visp ablations` runs this recipe, and gives it its settings
        drive(job, options)
        return
    with _clean_errors():
        fields = option_fields(options)
        arguments = parse(["train", *(sys.argv[1:] if argv is None else argv)], fields)
        given = given_flags(arguments, flat_fields() | fields)
        settings, values = load_with_options(arguments.config, options, **given)
        _show_log()
        quiet_libraries()
        from transformers import set_seed

        from visp_trl.pipeline.train import dry_run

        set_seed(settings.seed)  # for the first weights of the recipe's losses
        if arguments.dry_run:
            dry_run(settings, has_recipe=True)
        else:
            job(settings, *([values] if options else []))


@contextmanager
def _clean_errors() -> Iterator[None]:
    """Turn a user's mistake, a stop or a failed write into one message and an exit status, with no traceback."""
    threads = set(threading.enumerate())
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe an encoding that lacks most characters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    except UserError as error:
        _stop(f"error: {error}", 2)
    except Interrupted as stop:
        print(f"{stop} Run the same command to go on.", file=sys.stderr, flush=True)
        if any(not thread.daemon for thread in set(threading.enumerate()) - threads):
            os._exit(130)  # Python would wait at exit for the threads of a reward that hangs
        sys.exit(130)
    except KeyboardInterrupt:
        _stop("Stopped. Run the same command to go on.", 130)
    except BrokenPipeError:  # as in `visp score | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not (failure := failed_write(error)):
            raise
        file = failure.filename or "a file"
        _stop(f"error: cannot write {file}: {failure.strerror}. Mend that and run the command again.", 2)


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)


def _show_log() -> None:
    logger = logging.getLogger("visp_trl")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False  # some of the OCR libraries give the root logger a handler
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
