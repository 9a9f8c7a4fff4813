"""Read pairs, ratings and scored samples, each as completions on an example."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from visp_trl.data.examples import COLUMNS, read_examples
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.tables.cells import cell_text, fold, id_key, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.tables.user_split import splits_of_tables
from visp_trl.errors import UserError
from visp_trl.reward_training.rating_sheets import is_sheet_folder, sheet_records

logger = logging.getLogger(__name__)

_PAIR = ("chosen", "rejected")
_JUDGEMENT_COLUMNS = (*_PAIR, "rating", "score", "candidates", "source")

Rated = tuple[str, float]
"""A completion and its rating."""


@dataclass(frozen=True)
class Judgement:
    """One row of the data: a pair, a rated completion, or a model's scored samples."""

    example: Row
    """What the completions answer: its image, its columns, its `split` and its `source`."""
    completions: list[Rated]
    """Each with its rating. Of a pair, the chosen one comes first and has 1, and the rejected one 0."""
    is_pair: bool
    about: tuple[str, str] | None
    """A key that the judgements of one example share: its table and its columns. None if the row names none."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read the tables, as the flags of the same names say."""

    posts: str | None = None
    """The table of the examples that the data names by id."""
    rating: Sequence[str] = ()
    fields: Sequence[str] = ()
    """The columns of a prompt template."""
    no_pictures: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False


def read_judgements(sources: Sequence[str], how: ReadOptions) -> list[Judgement]:
    """Read all the tables. Where there are several, one with no `source` column is its own source."""
    mapped = {ours: theirs for ours, theirs in how.columns.items() if how.posts and ours not in _JUDGEMENT_COLUMNS}
    columns = {ours: theirs for ours, theirs in how.columns.items() if ours not in mapped}
    rows = read_examples(how.posts, ("image",), columns=mapped, skip_bad_rows=how.skip_bad_rows) if how.posts else []
    examples = {id_key(row["id"]): row for row in rows}
    tables = [(source, _read(source, examples, columns, how)) for source in sources]
    splits = splits_of_tables(sources, [source for source, read in tables if "split" not in read[0].example])
    for source, read in tables:
        default = Path(source).name if len(sources) > 1 else None
        for example in (judgement.example for judgement in read):
            example["source"] = default if is_blank(example.get("source")) else str(example["source"])
            example |= {"split": splits[source]} if source in splits else {}
    return [judgement for _, read in tables for judgement in read]


def _read(source: str, examples: Mapping[str, Row], columns: Mapping[str, str], how: ReadOptions) -> list[Judgement]:
    names, is_sheet = [fold(name) for name in how.rating], is_sheet_folder(source)
    if is_sheet:
        records, names = sheet_records(Path(source).expanduser(), names), ["rating"]
    else:
        records = read_table(source, (), (*COLUMNS, *_JUDGEMENT_COLUMNS, "prompt", *names), columns)
    header = {name for record in records for name in record.cells}
    is_pairs, is_samples = set(_PAIR) <= header, "candidates" in header
    if not (is_pairs or is_samples):
        names = _rating_columns(source, header | ({"text"} if examples else set()), names)
    if "image" not in header and (is_samples or is_sheet) and not (examples or how.no_pictures):
        raise UserError(f"{source} names its posts by id. Give their table with --posts, or pass --no_pictures.")
    is_joined = bool(examples) and "id" in header and "image" not in header
    if examples and not header & {"id", "image"}:
        raise UserError(f"{source} has no `id` column, by which to find its posts in {how.posts}.")

    ratings = [NumberColumn(name, [record.cells.get(name) for record in records]) for name in names]

    def finish(row: Row) -> None:
        row["post_id"] = row.get("post_id") or row["id"]
        if is_joined and row["post_id"] not in examples:
            raise UserError(f"{how.posts} has no post with the id {row['post_id']}")
        if is_pairs:
            row["comments"] = [(_text(name, row[name]), float(name == "chosen")) for name in _PAIR]
        else:
            row["comments"] = _samples(row["candidates"], names) if is_samples else _rated(row, ratings)
        shown = [row.get(name) or None for name in ("image", "target", "prompt", *how.fields)]
        shown += [row["post_id"]] if is_samples or is_sheet else []
        row["about"] = (source, repr(shown)) if any(shown) else None
        if how.no_pictures:
            row["image"] = None

    # Many rows may be about one example, so its id is kept apart from the row's.
    for record in records:
        cell = record.cells.pop("id", None)
        post_id = None if is_blank(cell) else id_key(cell)
        example = examples.get(post_id or "", {}) if is_joined else {}
        given = {
            name: cell
            for name, cell in record.cells.items()
            if cell is not None or name not in example or name in names
        }
        record.cells = {name: cell for name, cell in example.items() if name != "id"} | given | {"post_id": post_id}
    required = _PAIR if is_pairs else ("candidates",) if is_samples else ("text",)
    rows = clean_rows(_with_known_splits(records, is_joined), required, skip_bad_rows=how.skip_bad_rows, finish=finish)
    if unrated := sum(not row["comments"] for row in rows):
        if unrated == len(rows):
            raise UserError(f"No comment in {source} has a rating. Rate some, or name the rating with --rating.")
        logger.warning("%d rows of %s have no rating, and are left out.", unrated, source)
    return [Judgement(_example(row), row["comments"], is_pairs, row["about"]) for row in rows if row["comments"]]


def _with_known_splits(records: list[Record], is_joined: bool) -> list[Record]:
    """A row whose example is unknown is refused for that, and not for the split that it therefore lacks."""
    if is_joined and any(record.cells.get("split") for record in records):
        for record in records:
            if "image" not in record.cells:
                record.cells["split"] = "train"
    return records


def _example(row: Row) -> Row:
    dropped = (*_PAIR, "candidates", "comments", "about", "post_id", "text")
    return {name: cell for name, cell in row.items() if name not in dropped} | {"id": row["post_id"]}


def _rating_columns(source: str, header: set[str], asked: list[str]) -> list[str]:
    if lacking := [name for name in asked if name not in header]:
        raise UserError(f"--rating names `{lacking[0]}`, but {source} has the columns {', '.join(sorted(header))}.")
    names = asked or sorted(header & {"rating", "score"})[:1]
    if not (names and "text" in header):
        raise UserError(
            f"{source} needs the columns `chosen` and `rejected`, or `text` and `rating`; it has "
            f"{', '.join(sorted(header))}. Map yours with --columns OURS=YOURS. For a model's samples, write them "
            "with `visp generate --json`."
        )
    return names


def _rated(row: Row, columns: Sequence[NumberColumn]) -> list[Rated]:
    rating = _mean_rating(row, columns)
    return [] if rating is None else [(row["text"], rating)]


def _samples(candidates: Any, names: Sequence[str]) -> list[Rated]:
    """Read scored candidates. `visp generate` calls the total `score`, and a run's samples call it `reward`."""
    if not (
        isinstance(candidates, list)
        and all(isinstance(candidate, dict) and "text" in candidate for candidate in candidates)
    ):
        raise UserError("`candidates` is not a list of comments with their scores")
    rated = []
    for candidate in candidates:
        scores = {fold(name): score for name, score in (candidate.get("rewards") or {}).items()}
        if lacking := [name for name in names if name not in scores]:
            raise UserError(f"--rating names `{lacking[0]}`, but the rewards are: {', '.join(scores)}")
        columns = [NumberColumn(name) for name in names or ["score" if "score" in candidate else "reward"]]
        rating = _mean_rating(scores if names else candidate, columns)
        if rating is not None:
            rated.append((_text("text", candidate["text"] or ""), rating))
    return rated


def _mean_rating(cells: Mapping[str, Any], columns: Sequence[NumberColumn]) -> float | None:
    if any(is_blank(cells.get(column.name)) for column in columns):
        return None
    return fmean(column.read(cells[column.name]) for column in columns)


def _text(name: str, cell: object) -> str:
    return plain_spaces(trimmed(cell_text(name, cell)))
