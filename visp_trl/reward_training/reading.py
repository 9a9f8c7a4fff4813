"""Read pairs, ratings, rating sheets and scored samples, each as completions on an example."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from visp_trl.data.examples import COLUMNS, read_examples
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import PAIR, Row, clean_rows, images_of
from visp_trl.data.tables.cells import cell_text, fold, id_key, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.chats import CHAT_COLUMNS, convert_chats
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.tables.user_split import splits_of_tables
from visp_trl.errors import UserError
from visp_trl.migrations.tables import fill_rated_texts
from visp_trl.reports.rating_sheets import KEY, RANK, SHEET
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.storage import check_format, read_json

logger = logging.getLogger(__name__)

_RATINGS = "ratings.json"
_JUDGEMENT_COLUMNS = (*PAIR, "rating", "score", "candidates", "source")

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

    @property
    def images(self) -> list[str]:
        return images_of(self.example)


def read_judgements(
    settings: RewardTrainingSettings,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    fetch_images: bool = False,
) -> list[Judgement]:
    """Read all the tables of `--data`. Where there are several, one with no `source` column is its own source."""
    reading: dict[str, Any] = {"skip_bad_rows": skip_bad_rows, "fetch_images": fetch_images}
    sources, posts, columns = settings.data, settings.posts, columns or {}
    of_posts = {ours: theirs for ours, theirs in columns.items() if posts and ours not in _JUDGEMENT_COLUMNS}
    of_data = {ours: theirs for ours, theirs in columns.items() if ours not in of_posts}
    rows = read_examples(posts, ("image",), columns=of_posts, **reading) if posts else []
    examples = {id_key(row["id"]): row for row in rows}
    tables = [(source, _read(source, examples, settings, of_data, **reading)) for source in sources]
    splits = splits_of_tables(sources, [source for source, read in tables if "split" not in read[0].example])
    for source, read in tables:
        default = Path(source).name if len(sources) > 1 else None
        for example in (judgement.example for judgement in read):
            example["source"] = default if is_blank(example.get("source")) else str(example["source"])
            example |= {"split": splits[source]} if source in splits else {}
    return [judgement for _, read in tables for judgement in read]


def _read(
    source: str,
    examples: dict[str, Row],
    settings: RewardTrainingSettings,
    columns: dict[str, str],
    skip_bad_rows: bool = False,
    fetch_images: bool = False,
) -> list[Judgement]:
    """Read one table. `examples` are those of `--posts`, by id."""
    names = [fold(name) for name in settings.rating]
    if is_sheet := Path(source, KEY).expanduser().is_file():
        records, names = _sheet_records(Path(source).expanduser(), names), ["rating"]
    else:
        records = read_table(source, (), (*COLUMNS, *_JUDGEMENT_COLUMNS, *CHAT_COLUMNS, *names), columns)
    convert_chats(records, fetch_images=fetch_images)
    for record in (record for record in records if record.cells.keys() >= {"stage", "step", "candidates"}):
        # A run's samples.jsonl shows its filled prompt and its rewards' columns, which are not what is judged.
        record.cells = {name: record.cells[name] for name in ("id", "target", "candidates") if name in record.cells}
    header = {name for record in records for name in record.cells}
    header |= {"image"} if "images" in header else set()
    is_pairs, is_samples = set(PAIR) <= header, "candidates" in header
    if not (is_pairs or is_samples):
        names = _rating_columns(source, header | ({"text"} if examples else set()), names)
    if "image" not in header and (is_samples or is_sheet) and not (examples or settings.no_pictures):
        raise UserError(f"{source} names its examples by id. Give their table with --posts, or pass --no_pictures.")
    is_joined = bool(examples) and "id" in header and "image" not in header
    if examples and not header & {"id", "image"}:
        raise UserError(f"{source} has no `id` column, by which to find its examples in {settings.posts}.")

    ratings = [NumberColumn(name, [record.cells.get(name) for record in records]) for name in names]
    fields = template_fields(settings.prompt_template or "")

    def finish(row: Row) -> None:
        row["post_id"] = row.get("post_id") or row["id"]
        if is_joined and row["post_id"] not in examples:
            raise UserError(f"{settings.posts} has no row with the id {row['post_id']}")
        if is_pairs:
            row["comments"] = [(_text(name, row[name]), float(name == "chosen")) for name in PAIR]
        elif is_samples:
            row["comments"] = _samples(row["candidates"], names)
        else:
            rating = _mean_rating(row, ratings)
            row["comments"] = [] if rating is None else [(row["text"], rating)]
        shown = [row.get(name) or None for name in ("image", "target", "prompt", *fields)]
        shown += images_of(row) if "images" in row else []
        shown += [row["post_id"]] if is_samples or is_sheet else []
        row["about"] = (source, repr(shown)) if any(shown) else None
        if settings.no_pictures:
            row["image"] = None
            row.pop("images", None)

    _join(records, examples if is_joined else {}, names)
    required = PAIR if is_pairs else ("candidates",) if is_samples else ("text",)
    rows = clean_rows(records, required, skip_bad_rows=skip_bad_rows, finish=finish)
    if unrated := sum(not row["comments"] for row in rows):
        if unrated == len(rows):
            raise UserError(f"No completion in {source} has a rating. Rate some, or name the rating with --rating.")
        logger.warning("%d rows of %s have no rating, and are left out.", unrated, source)
    return [Judgement(_example(row), row["comments"], is_pairs, row["about"]) for row in rows if row["comments"]]


def _join(records: list[Record], examples: Mapping[str, Row], rating_names: Sequence[str]) -> None:
    """Give each record the columns of its example, whose id becomes its `post_id`, since many records may share it."""
    for record in records:
        id_cell = record.cells.pop("id", None)
        post_id = None if is_blank(id_cell) else id_key(id_cell)
        example = {name: cell for name, cell in examples.get(post_id or "", {}).items() if name != "id"}
        inherited = example.keys() - rating_names
        if example:  # a model's samples note the prompt as it was shown, which is no column of the example
            record.cells.pop("prompt", None)
        given = {name: cell for name, cell in record.cells.items() if cell is not None or name not in inherited}
        record.cells = example | given | {"post_id": post_id}
    # A row whose example is unknown is refused for that, and not for the split that it therefore lacks.
    if examples and any(record.cells.get("split") for record in records):
        for record in records:
            if record.cells["post_id"] not in examples:
                record.cells["split"] = "train"


def _example(row: Row) -> Row:
    dropped = (*PAIR, "candidates", "comments", "about", "post_id", "text")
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


def _sheet_records(folder: Path, criteria: Sequence[str]) -> list[Record]:
    """Read a rating sheet's results. A `rating` is the mean over the raters and `criteria`, by default all of them."""
    results = read_json(folder / _RATINGS) if (folder / _RATINGS).exists() else {}
    if "items" not in results:
        raise UserError(
            f"{folder} holds no ratings of single completions. Run `visp import-ratings {folder} SHEET...`."
        )
    check_format(results["format_version"], folder / _RATINGS)
    rated = [*results["criteria"], *([RANK] if results.get("preferred") else [])]
    if unknown := [name for name in criteria if name not in rated]:
        raise UserError(f"--rating names `{unknown[0]}`, but {folder} has ratings of {', '.join(rated)}.")
    criteria, items = criteria or list(results["criteria"]) or rated, read_json(folder / KEY)["items"]
    if results["items"].keys() != items.keys():
        raise UserError(f"{folder / _RATINGS} is of another sheet. Run `visp import-ratings` again.")
    fill_rated_texts(items, folder / SHEET)
    records = []
    for item, entry in items.items():
        given = {name: -value if name == RANK else value for name, value in results["items"][item].items()}
        rating = fmean(given[name] for name in criteria) if given.keys() >= set(criteria) else None
        cells = entry.get("post", {}) | {"id": entry["id"], "text": entry.get("text"), "rating": rating}
        if cells["text"]:
            records.append(Record(f"{folder} item {item}", folder.absolute(), cells))
    return records


def _samples(candidates: Any, names: Sequence[str]) -> list[Rated]:
    """Read scored candidates. `visp generate` calls the total `score`, and a run's samples call it `reward`."""
    if not isinstance(candidates, list) or not all(isinstance(entry, dict) and "text" in entry for entry in candidates):
        raise UserError("`candidates` is not a list of completions with their scores")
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
