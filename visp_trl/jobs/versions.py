"""Record the versions of the code that a run was trained with."""

import logging
import platform
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from visp_trl import __version__
from visp_trl.storage import digest, file_digest

logger = logging.getLogger(__name__)

_LIBRARIES = (
    *("torch", "transformers", "trl", "peft", "accelerate", "datasets"),
    *("tokenizers", "safetensors", "bitsandbytes", "numpy", "pillow"),
)


def with_current_versions(earlier: list[dict[str, str]]) -> list[dict[str, str]]:
    """Add today's versions to a run's `earlier` ones, with a warning, if they differ from the last."""
    now = _current_versions()
    if not earlier:
        return [now]
    changes = [f"{name} {old} is now {now.get(name)}" for name, old in earlier[-1].items() if old != now.get(name)]
    if not changes:
        return earlier
    logger.warning("The run was started with other versions, so its figures may differ: %s.", ", ".join(changes))
    return [*earlier, now]


@cache
def _current_versions() -> dict[str, str]:
    # A checkout's code changes while its version number does not.
    source = digest([file_digest(path) for path in sorted(Path(__file__).parent.parent.rglob("*.py"))])
    versions = {"python": platform.python_version(), "visp-trl": f"{__version__}+{source[:8]}"}
    return versions | {
        name: found.version for name in _LIBRARIES if (found := next(iter(distributions(name=name)), None))
    }
