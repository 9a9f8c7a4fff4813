"""Read, clean, merge, split, filter, extract, write."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.posts import COLUMNS, REQUIRED
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.spelling import natural_spelling, paper_spelling
from visp_trl.data.splits import assign_splits
from visp_trl.data.tables import PREPARED_TABLE, Record, is_blank, read_table, read_text
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.preparation import funnel as steps
from visp_trl.preparation.leaks import comment_is_in_ocr, linked_groups, overlap, picture_groups
from visp_trl.preparation.sources import read_more_plus, read_msti
from visp_trl.storage import FORMAT_VERSION, cache_dir, json_lines, write_json, write_text

logger = logging.getLogger(__name__)

_MAX_WORDS = 40
_WORKING_COLUMNS = (steps.PLACE, "_picture", "_published")


@dataclass
class Preparation:
    """`visp prepare --help` describes these."""

    output_dir: Path
    data: str | None = None
    more_plus: Path | None = None
    msti: Path | None = None
    images: Sequence[Path] = ()
    columns: dict[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    published_spelling: bool = False
    random_split: bool = False
    image_grouping: bool = True
    id_lists: dict[str, Path] = field(default_factory=dict)
    dip: str | None = None
    dip_threshold: float = 0.5
    prompt_parts: Sequence[str] = ("ocr",)
    extractors: dict[str, str] = field(default_factory=dict)
    seed: int = 42
    overwrite: bool = False


def prepare(options: Preparation) -> str:
    """Writes `data.jsonl`, `prepare.json` and `dropped.jsonl`, and returns the summary to show."""
    _check(options)
    funnel = steps.Funnel(public=options.data is None)
    records = _read_public(options, funnel) if funnel.public else _read_own(options, funnel)
    images = options.images[0] if options.images and not funnel.public else None
    rows = clean_rows(records, REQUIRED, images=images, skip_bad_rows=options.skip_bad_rows)
    funnel.record("usable", rows)
    extractors = choose_extractors(options.prompt_parts, options.extractors, rows)
    for row, picture in zip(rows, picture_groups([row["image"] for row in rows]), strict=True):
        row["_picture"] = picture
    if options.id_lists:
        _split_by_lists(rows, options.id_lists)
    if not options.random_split:
        rows = _merge_copies(rows, funnel.public)
        funnel.record("left after merging copies", rows)
    method, largest = _split(rows, options)
    if options.dip:  # after the split, so that a filter moves no post to another split
        rows = _filter_by_dip(rows, options.dip, options.dip_threshold)
        funnel.record(steps.DIP_KEPT, rows)
    rows = fill_context(rows, extractors)
    report = {
        "format_version": FORMAT_VERSION,
        "funnel": funnel.steps,
        "split": {"method": method, "seed": options.seed, "largest_group": largest},
        "overlap": overlap(rows, [row["_picture"] for row in rows]),
        "statistics": steps.statistics(rows),
        "comment_in_ocr": [row["id"] for row in rows if comment_is_in_ocr(row)],
    }
    _write(options, rows, report, funnel)
    return _summary(options, report, funnel)


def _check(options: Preparation) -> None:
    if (options.data is None) == (options.more_plus is None and options.msti is None):
        raise UserError("Give either --data, or the public sources with --more_plus and --msti.")
    if missing := [folder for folder in options.images if not folder.is_dir()]:
        raise UserError(f"--images {missing[0]} is not a folder.")
    if options.data and len(options.images) > 1:
        raise UserError("With --data, --images is the one folder that the table's paths start from.")
    if options.random_split and options.id_lists:
        raise UserError("Choose either --random_split or id lists.")
    table = (options.output_dir / PREPARED_TABLE).resolve()
    if options.data and table.exists() and Path(options.data).resolve() in (table, table.parent):
        raise UserError(f"{table} is the input. Choose another --output_dir.")


def _read_own(options: Preparation, funnel: steps.Funnel) -> list[Record]:
    records = read_table(str(options.data), REQUIRED, COLUMNS, options.columns)
    _start(records, funnel)
    return records


def _start(records: list[Record], funnel: steps.Funnel) -> None:
    for record in records:
        record.cells[steps.PLACE] = record.place
    funnel.record("read", (record.cells for record in records))


def _read_public(options: Preparation, funnel: steps.Funnel) -> list[Record]:
    records = read_more_plus(options.more_plus, options.images) if options.more_plus else []
    records += read_msti(options.msti, options.images) if options.msti else []
    _start(records, funnel)
    spell = paper_spelling if options.published_spelling else natural_spelling
    seen: Counter[str] = Counter()
    for cells in (record.cells for record in records):
        cells["_published"] = paper_spelling(cells["text"])
        # A post or a target that is nothing but emoji codes keeps them.
        cells.update({name: spell(cells[name]) or paper_spelling(cells[name]) for name in ("text", "target")})
        seen[cells["id"]] += 1
        if seen[cells["id"]] > 1:
            cells["id"] += f"-{seen[cells['id']]}"

    def keep(step: str, kept: list[Record]) -> list[Record]:
        funnel.record(step, (record.cells for record in kept))
        return kept

    records = keep(steps.WITH_TARGET, [one for one in records if not is_blank(one.cells["target"])])
    records = keep(steps.SHORT_ENOUGH, [one for one in records if len(one.cells["_published"].split()) <= _MAX_WORDS])
    missing = [one for one in records if not Path(one.cells["image"]).is_file()]
    if missing and (not options.skip_bad_rows or len(missing) == len(records)):
        listing = "\n".join(f"  {one.place}: image {one.cells['image']} does not exist" for one in missing)
        raise UserError(
            f"{listing}\n{len(missing)} of {len(records)} posts have no image. Point --images at the full sets "
            "(docs/data.md says where they are), or pass --skip_bad_rows to go on without those posts."
        )
    return keep("with an image", [one for one in records if Path(one.cells["image"]).is_file()])


def _merge_copies(rows: list[Row], public: bool) -> list[Row]:
    """The two sources word one post's target differently. In a user's table, another target is another example."""
    merged: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        key = (text_key(row["text"]), row["_picture"], row.get("split"), None if public else text_key(row["target"]))
        first = merged.setdefault(key, row)
        if first is not row:
            ids = [*(first.get("source_ids") or ()), row["id"], *(row.get("source_ids") or ())]
            first["source_ids"] = list(dict.fromkeys(ids))
    return list(merged.values())


def _split_by_lists(rows: list[Row], lists: dict[str, Path]) -> None:
    listed: dict[str, str] = {}
    for split, path in lists.items():
        for name in filter(None, (line.strip(' \t",;') for line in read_text(path).splitlines())):
            if name.casefold() != "id" and listed.setdefault(name, split) != split:
                raise UserError(f"The id {name} is in both the {listed[name]} and the {split} list.")
    names = [[row["id"], *(row.get("source_ids") or ())] for row in rows]
    if unknown := sorted(listed.keys() - {name for own in names for name in own}):
        raise UserError(f"{len(unknown)} listed ids belong to no usable post: {', '.join(unknown)}.")
    for row, own in zip(rows, names, strict=True):
        row["split"] = next((listed[name] for name in own if name in listed), "train")


def _split(rows: list[Row], options: Preparation) -> tuple[str, int]:
    texts, pictures = [text_key(row["text"]) for row in rows], [row["_picture"] for row in rows]
    groups = linked_groups(texts, *([pictures] if options.image_grouping else []))
    largest = max(Counter(groups).values())
    if "split" in rows[0] and not options.random_split:
        return "id lists" if options.id_lists else "the table's own", largest
    splits = assign_splits(range(len(rows)) if options.random_split else groups, options.seed)
    for row, split in zip(rows, splits, strict=True):
        row["split"] = split
    return "random" if options.random_split else "grouped", largest


def _filter_by_dip(rows: list[Row], name: str, threshold: float) -> list[Row]:
    from visp_trl.runtime import default_device
    from visp_trl.scoring.dip import DIPReward

    detector = DIPReward.from_pretrained(name, default_device(), "no")
    detector.cache_images()
    # The detector learnt from text in the sources' own spelling.
    scores = detector.score([row.get("_published") or row["text"] for row in rows], [row["image"] for row in rows])
    if not (kept := [row for row, score in zip(rows, scores, strict=True) if score >= threshold]):
        raise UserError(f"The detector scores every post below {threshold}. Lower --dip_threshold.")
    return kept


def _write(options: Preparation, rows: list[Row], report: dict[str, Any], funnel: steps.Funnel) -> None:
    folder, table = options.output_dir, []
    for row in rows:
        image = Path(row["image"])
        if image.parent == cache_dir("images"):  # it came from an image column, and a cache may be emptied
            (folder / "images").mkdir(parents=True, exist_ok=True)
            image = Path(shutil.copy(image, folder / "images"))
        known = {name: row[name] for name in COLUMNS if name in row}
        others = {name: cell for name, cell in row.items() if name not in _WORKING_COLUMNS}
        table.append(known | others | {"image": Path(os.path.relpath(image.resolve(), folder.resolve())).as_posix()})
    path, text = folder / PREPARED_TABLE, json_lines(table)
    if path.exists() and not options.overwrite and path.read_bytes() != text.encode():
        raise UserError(f"{path} holds other data. Choose another --output_dir, or pass --overwrite.")
    write_text(path, text)
    write_text(folder / "dropped.jsonl", json_lines(funnel.dropped))
    write_json(folder / "prepare.json", report)


def _summary(options: Preparation, report: dict[str, Any], funnel: steps.Funnel) -> str:
    if leaked := report["comment_in_ocr"]:
        logger.warning(
            "Warning: the comment is inside its own OCR text in %d posts: %s", len(leaked), ", ".join(leaked)
        )
    linked_by = "text or picture" if options.image_grouping else "text"
    lines = [funnel.table(), "", steps.statistics_table(report["statistics"], funnel.public), ""]
    lines.append(
        f"Split: {report['split']['method']}. "
        f"Largest group of posts linked by {linked_by}: {report['split']['largest_group']}."
    )
    for split, shared in report["overlap"].items():
        lines.append(
            f"Of {shared['posts']} {split} posts, {shared['text_in_train']} have a training post's text "
            f"and {shared['image_in_train']} its picture."
        )
    lines.append(
        f"Wrote {options.output_dir / PREPARED_TABLE}. dropped.jsonl lists the {len(funnel.dropped)} rows left out."
    )
    return "\n".join(lines)
