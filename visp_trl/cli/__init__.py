"""The `visp` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import errno
import logging
import os
import sys
from collections.abc import Sequence

from visp_trl.cli.parser import parse
from visp_trl.errors import Interrupted, UserError


def main(argv: Sequence[str] | None = None) -> None:
    try:
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        _show_log()
        from visp_trl.cli import commands

        getattr(commands, arguments.command.replace("-", "_"))(arguments)
    except UserError as error:
        _stop(f"error: {error}", 2)
    except Interrupted as stop:
        _stop(f"{stop} Run the same command to go on.", 130)
    except KeyboardInterrupt:
        _stop("Stopped. Run the same command to go on.", 130)
    except BrokenPipeError:  # as in `visp score | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise
        _stop(
            f"error: cannot write {error.filename or 'a file'}: {error.strerror}. Mend that and run the command again.",
            2,
        )


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)


def _show_log() -> None:
    logger = logging.getLogger("visp_trl")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False  # some of the OCR libraries give the root logger a handler
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
