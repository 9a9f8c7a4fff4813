"""Make a page of docs/ for each file in docs/templates/, from the JSON files in docs/results/.

`python docs/publish.py vlm=runs/vlm/report.json` first records that file as docs/results/vlm.json. Only the figures
that a template reads are kept, so write the template first, and record the file again to show more of it.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

DOCS = Path(__file__).parent
_QUOTED_DATA = "examples"  # the key under which a report quotes its data


def public(value: Any) -> Any:
    """Make a record fit to commit: drop quoted examples and local folders, and round to five digits."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items() if key != _QUOTED_DATA}
    if isinstance(value, list):
        return [public(item) for item in value]
    if isinstance(value, str) and Path(value).is_absolute():
        return Path(value).name
    return float(f"{value:.5g}") if isinstance(value, float) else value


class Watched(Mapping[str, Any]):
    """A mapping that notes which of its entries are read, at every depth."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = {key: _watched(item) for key, item in entries.items()}
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        self._read.update(self._entries)
        return iter(self._entries)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def what_was_read(self) -> dict[str, Any]:
        return {key: _what_was_read(item) for key, item in self._entries.items() if key in self._read}


def _watched(value: Any) -> Any:
    if isinstance(value, list):
        return [_watched(item) for item in value]
    return Watched(value) if isinstance(value, dict) else value


def _what_was_read(value: Any) -> Any:
    if isinstance(value, list):
        return [_what_was_read(item) for item in value]
    return value.what_was_read() if isinstance(value, Watched) else value


def with_interval(gain: Mapping[str, Any], digits: int = 1) -> str:
    """Format a difference as `+1.2 (+0.3 to +2.0)`."""
    low, high = gain["interval"]
    return f"{gain['difference']:+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def cells(metrics: Mapping[str, float], formats: Sequence[tuple[str, str]]) -> str:
    """Format one row of a Markdown table from (metric, format) pairs. A missing metric leaves its cell empty."""
    return " | ".join(format(metrics[key], spec) if key in metrics else "" for key, spec in formats)


def templates() -> dict[str, str]:
    """The text of each template, by its page's file name."""
    return {path.stem: path.read_text(encoding="utf-8") for path in (DOCS / "templates").glob("*.jinja")}


def recorded() -> dict[str, Any]:
    """Each committed record, by the name that templates know it by."""
    return {path.stem: json.loads(path.read_bytes()) for path in (DOCS / "results").glob("*.json")}


def render(sources: Mapping[str, str], figures: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Fill in the templates. Returns the pages, and the part of each record that they show."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"f": format, "with_interval": with_interval, "cells": cells}
    watched = {name: Watched(record) for name, record in figures.items()}
    pages = {name: environment.from_string(text).render(watched) for name, text in sources.items()}
    return pages, {name: record.what_was_read() for name, record in watched.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", metavar="NAME=FILE")
    sources = dict(record.split("=", 1) for record in parser.parse_args(argv).records)
    new = {name: public(json.loads(Path(source).read_bytes())) for name, source in sources.items()}
    pages, shown = render(templates(), recorded() | new)
    if unused := [name for name in new if not shown[name]]:
        parser.error(f"no template shows a figure of {', '.join(unused)}. Write the template first.")
    for name in new:
        (DOCS / "results" / f"{name}.json").write_text(json.dumps(shown[name], indent=1) + "\n", encoding="utf-8")
    for name, page in pages.items():
        (DOCS / name).write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
