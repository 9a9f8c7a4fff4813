"""The cases that `ablations.json` holds already, so that running some again loses none."""

import logging
from collections.abc import Mapping
from typing import Any

from visp_trl.jobs.folder import JobFolder
from visp_trl.storage import DamagedFile

logger = logging.getLogger(__name__)

Key = tuple[str, str]
"""A part, and one of its cases."""
Results = dict[Key, dict[str, Any]]


def saved_results(job: JobFolder) -> Results:
    """Read each saved case's entry, with its `changes`."""
    try:
        report = job.read_record()
    except DamagedFile:
        logger.warning(
            "%s is damaged. Name its other cases again to have them back: they stay trained.", job.record_file
        )
        return {}
    compared = {
        key: entry | {"changes": report["cases"][key[0]][key[1]]}
        for key, entry in by_key(report.get("parts", {})).items()
    }
    return compared | by_key(report.get("not_compared", {}))


def in_order(asked: Mapping[Key, Any], saved: Mapping[Key, Any]) -> list[Key]:
    """Order the cases. A part keeps its first case, the base of its comparisons, unless all are asked for again."""
    partly_asked = {part for part, _ in saved.keys() - asked.keys()}
    keys = dict.fromkeys([*(key for key in saved if key[0] in partly_asked), *asked])
    parts = list(dict.fromkeys(part for part, _ in [*saved, *asked]))
    return sorted(keys, key=lambda key: parts.index(key[0]))


def by_key(parts: Mapping[str, Mapping[str, Any]]) -> dict[Key, Any]:
    """Flatten `{part: {case: value}}` to `{(part, case): value}`."""
    return {(part, case): value for part, cases in parts.items() for case, value in cases.items()}


def by_part(values: Mapping[Key, Any]) -> dict[str, dict[str, Any]]:
    """The inverse of `by_key`."""
    parts: dict[str, dict[str, Any]] = {}
    for (part, case), value in values.items():
        parts.setdefault(part, {})[case] = value
    return parts
