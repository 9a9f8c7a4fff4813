"""Make a page of docs/ for each file in docs/templates/, from the JSON files in docs/results/.

`python docs/publish.py cpu=runs/cpu/report.json` first records that file as docs/results/cpu.json.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

DOCS = Path(__file__).parent
_QUOTES_POSTS = "examples"


def public(value: Any) -> Any:
    """Without posts, local folders, or digits that mean nothing."""
    if isinstance(value, dict):
        return {key: public(one) for key, one in value.items() if key != _QUOTES_POSTS}
    if isinstance(value, list):
        return [public(one) for one in value]
    if isinstance(value, str) and Path(value).is_absolute():
        return Path(value).name
    return float(f"{value:.5g}") if isinstance(value, float) else value


def verdict(gain: Mapping[str, Any]) -> str:
    """On a claim that this difference is positive."""
    low, high = gain["interval"]
    return "held" if low > 0 else "failed" if high < 0 else "within noise"


def with_interval(gain: Mapping[str, Any], digits: int = 1) -> str:
    low, high = gain["interval"]
    return f"{gain['difference']:+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def cells(metrics: Mapping[str, float], formats: Sequence[tuple[str, str]]) -> str:
    return " | ".join(format(metrics[key], spec) if key in metrics else "" for key, spec in formats)


def pages() -> dict[str, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DOCS / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"f": format, "with_interval": with_interval, "cells": cells}
    figures = {path.stem: json.loads(path.read_bytes()) for path in (DOCS / "results").glob("*.json")}
    return {
        name.removesuffix(".jinja"): environment.get_template(name).render(figures, verdict=verdict)
        for name in environment.list_templates()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", metavar="NAME=FILE")
    for record in parser.parse_args().records:
        name, _, source = record.partition("=")
        text = json.dumps(public(json.loads(Path(source).read_bytes())), indent=1)
        (DOCS / "results" / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    for name, page in pages().items():
        (DOCS / name).write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
