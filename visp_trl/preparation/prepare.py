"""The steps of `visp prepare`: read, clean, merge, split, filter, extract and write."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.examples import REQUIRED, columns_to_fill, needs_one_image, read_records
from visp_trl.data.leaks.answers import leaking_parts
from visp_trl.data.leaks.between_splits import image_numbers, linked_rows, overlap, separate_training_leaks
from visp_trl.data.listing import listed
from visp_trl.data.rows import BY_NOTHING, BY_QUESTION, BY_TEXT, LINKED_BY, Row, clean_rows, images_of
from visp_trl.data.spelling import natural_spelling, paper_spelling
from visp_trl.data.splits import example_key, split_by_groups, with_splits
from visp_trl.data.tables.cells import id_key, is_blank
from visp_trl.data.tables.chats import convert_chats
from visp_trl.data.tables.reading import Record, read_text
from visp_trl.data.tables.sources import PREPARED_TABLE, table_files
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.jobs.fingerprints import with_image_hashes
from visp_trl.preparation import funnel as steps
from visp_trl.preparation.folder import check_folder, write_prepared
from visp_trl.sarcasm.public_data import read_more_plus, read_msti
from visp_trl.storage import STAMP, digest

if TYPE_CHECKING:
    import torch

_MAX_WORDS = 40
_WORKING_COLUMNS = (steps.PLACE, "_image_group", "_published")


@dataclass
class Preparation:
    """The options of a preparation. Each is a flag that `visp prepare --help` describes."""

    output_dir: Path
    data: str | None = None
    more_plus: Path | None = None
    msti: Path | None = None
    images: Sequence[Path] = ()
    columns: dict[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    fetch_images: bool = False
    optional_target: bool = False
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


def prepare(options: Preparation, device: "torch.device | None" = None) -> str:
    """Turn a table or the public sources into training data: `data.jsonl`, `prepare.json` and `dropped.jsonl`.

    Args:
        options: What to read, and how to split and filter it.
        device: Where the extractors and the detector run. By default the GPU, if there is one.

    Returns:
        A summary to print.
    """
    _check_options(options)
    check_folder(options.output_dir, _input_files(options), options.overwrite)
    funnel = steps.Funnel(public=options.data is None)
    rows = _read_rows(options, funnel)
    extractors = choose_extractors(options.prompt_parts, options.extractors, rows)
    if options.id_lists:
        _split_by_lists(rows, options.id_lists)
    made_from = _made_from(options, rows, extractors)
    check_folder(options.output_dir, [path for row in rows for path in images_of(row)], options.overwrite, made_from)
    _group_by_image(rows, options)
    if not options.random_split:
        rows = _merge_copies(rows, funnel.public)
        funnel.record("left after merging copies", rows)
    largest = max(Counter(linked_rows(rows)).values())
    rows, method = _split(rows, options, funnel)
    if options.dip:  # after the split, so that a filter moves no row to another split
        rows = _filter_by_dip(rows, options.dip, options.dip_threshold, device)
        funnel.record(steps.DIP_KEPT, rows)
    rows = fill_context(rows, extractors, device, task=None)
    report = {
        **STAMP,
        "made_from": made_from,
        "funnel": funnel.steps,
        "split": {"method": method, "seed": options.seed, "largest_group": largest},
        "overlap": overlap(rows, [row["_image_group"] for row in rows]),
        "statistics": steps.statistics(rows),
        # These rows keep their OCR text, since only a run knows whether its task hides it.
        "comment_in_ocr": [row["id"] for row in rows if leaking_parts(row)],
    }
    rows = [{name: row[name] for name in row if name not in _WORKING_COLUMNS} for row in rows]
    write_prepared(options.output_dir, rows, report, funnel.dropped, options.overwrite)
    return _summary(options, report, funnel)


def _check_options(options: Preparation) -> None:
    if (options.data is None) == (options.more_plus is None and options.msti is None):
        raise UserError("Give either --data, or the public sources with --more_plus and --msti.")
    if missing := [folder for folder in options.images if not folder.is_dir()]:
        raise UserError(f"--images {missing[0]} is not a folder.")
    if options.data and len(options.images) > 1:
        raise UserError("With --data, --images is the one folder that the table's paths start from.")
    if options.random_split and options.id_lists:
        raise UserError("Choose either --random_split or id lists.")


def _input_files(options: Preparation) -> list[Path]:
    files = [*(table_files(options.data) if options.data else ()), *options.id_lists.values()]
    files += options.more_plus.glob("*_df.tsv") if options.more_plus else ()
    return files + [options.msti / name for name in ("train", "val", "test", "image_ids.csv") if options.msti]


def _made_from(options: Preparation, rows: Sequence[Row], extractors: dict[str, str]) -> str:
    """A hash of all that decides the prepared table."""
    content = [row | {steps.PLACE: None} for row in with_image_hashes(rows)]
    choices = (options.random_split, options.image_grouping, options.dip, options.dip_threshold, options.seed)
    return digest(content, extractors, choices)


def _read_rows(options: Preparation, funnel: steps.Funnel) -> list[Row]:
    records = read_records(options.data, ("image",), (), options.columns) if options.data is not None else []
    has_images = any(name in record.cells for record in records for name in ("image", "images"))
    convert_chats(records, fetch_images=options.fetch_images, splits_text_pairs=not has_images)
    records += read_more_plus(options.more_plus, options.images) if options.more_plus else []
    records += read_msti(options.msti, options.images) if options.msti else []
    for record in records:
        record.cells[steps.PLACE] = record.place
    funnel.record("read", (record.cells for record in records))
    if funnel.public:
        _clean_public(records, options, funnel)
    elif options.images:
        records = [replace(record, folder=options.images[0]) for record in records]
    filled = columns_to_fill(options.data, records, (), options.optional_target) if options.data else REQUIRED
    if options.data and not (options.dip or needs_one_image(options.data, records, any_images=True)):
        filled = [name for name in filled if name != "image"]
    if options.dip and "text" not in filled:
        raise UserError(f"--dip scores a post's comment, and {options.data} has no `text`. Drop --dip.")
    rows = clean_rows(records, filled, skip_bad_rows=options.skip_bad_rows, offers_optional_target=not funnel.public)
    funnel.record("usable", rows)
    return rows


def _clean_public(records: list[Record], options: Preparation, funnel: steps.Funnel) -> None:
    """Respell the public sources' records and drop those that the paper drops, in place."""
    spell = paper_spelling if options.published_spelling else natural_spelling
    seen: Counter[str] = Counter()
    for cells in (record.cells for record in records):
        cells["_published"] = paper_spelling(cells["text"])
        # A text or a target that is nothing but emoji codes keeps them.
        cells.update({name: spell(cells[name]) or paper_spelling(cells[name]) for name in ("text", "target")})
        seen[cells["id"]] += 1
        if seen[cells["id"]] > 1:
            cells["id"] += f"-{seen[cells['id']]}"

    def keep(step: str, is_kept: Callable[[Row], bool]) -> None:
        records[:] = [record for record in records if is_kept(record.cells)]
        funnel.record(step, (record.cells for record in records))

    keep(steps.WITH_TARGET, lambda cells: not is_blank(cells["target"]))
    keep(steps.SHORT_ENOUGH, lambda cells: len(cells["_published"].split()) <= _MAX_WORDS)
    missing = [record for record in records if not Path(record.cells["image"]).is_file()]
    if missing and (not options.skip_bad_rows or len(missing) == len(records)):
        listing = listed([f"  {record.place}: image {record.cells['image']} does not exist" for record in missing])
        raise UserError(
            f"{listing}\n{len(missing)} of {len(records)} rows have no image. Point --images at the full sets "
            "(docs/data.md says where they are), or pass --skip_bad_rows to go on without those rows."
        )
    keep("with an image", lambda cells: Path(cells["image"]).is_file())


def _group_by_image(rows: list[Row], options: Preparation) -> None:
    """Note each row's group of near-duplicate images, and what may link it to others in a split."""
    was_prepared = any(file.name == PREPARED_TABLE for file in _input_files(options))
    for row, group in zip(rows, image_numbers(rows), strict=True):
        row["_image_group"] = group
        if (
            was_prepared and row.get(LINKED_BY) != BY_QUESTION
        ):  # an earlier preparation's choice lapses, and the user's own stays
            row.pop(LINKED_BY, None)
        if options.random_split or not options.image_grouping:
            row[LINKED_BY] = BY_NOTHING if options.random_split else BY_TEXT


def _merge_copies(rows: list[Row], public: bool) -> list[Row]:
    """Merge duplicate rows. The public sources word a target differently; in a table, every column must agree."""
    merged: dict[tuple[object, ...], Row] = {}
    for row in rows:
        key = (text_key(row["text"]) if public else example_key(row), row["_image_group"], row.get("split"))
        first = merged.setdefault(key, row)
        if first is not row:
            ids = [*(first.get("source_ids") or ()), row["id"], *(row.get("source_ids") or ())]
            first["source_ids"] = list(dict.fromkeys(ids))
    return list(merged.values())


def _split_by_lists(rows: list[Row], lists: dict[str, Path]) -> None:
    split_of: dict[str, str] = {}
    for split, path in lists.items():
        for name in filter(None, (line.strip(' \t",;') for line in read_text(path).splitlines())):
            if name.casefold() != "id" and split_of.setdefault(id_key(name), split) != split:
                raise UserError(f"The id {name} is in both the {split_of[name]} and the {split} list.")
    names = [[id_key(name) for name in (row["id"], *(row.get("source_ids") or ()))] for row in rows]
    if unknown := sorted(split_of.keys() - {name for row_ids in names for name in row_ids}):
        raise UserError(f"{len(unknown)} listed ids belong to no usable row: {listed(unknown, ', ')}.")
    for row, row_ids in zip(rows, names, strict=True):
        row["split"] = next((split_of[name] for name in row_ids if name in split_of), "train")


def _split(rows: list[Row], options: Preparation, funnel: steps.Funnel) -> tuple[list[Row], str]:
    """Give each row a split, and name the method used."""
    if options.random_split:
        return split_by_groups(rows, range(len(rows)), options.seed), "random"
    if "split" not in rows[0]:
        return with_splits(rows, options.seed), "grouped"
    kept, _ = separate_training_leaks(rows)
    funnel.record(steps.APART, kept)
    return kept, "id lists" if options.id_lists else "the table's own"


def _filter_by_dip(rows: list[Row], name: str, threshold: float, device: "torch.device | None") -> list[Row]:
    # Imported here, so that a preparation without a model needs no torch.
    from visp_trl.runtime import default_device
    from visp_trl.sarcasm.dip.reward import DIPReward

    detector = DIPReward.from_pretrained(name, device or default_device(), "no")
    detector.cache_images()
    # The detector learnt from text in the sources' own spelling.
    scores = detector.score([row.get("_published") or row["text"] for row in rows], [row["image"] for row in rows])
    if not (kept := [row for row, score in zip(rows, scores, strict=True) if score >= threshold]):
        raise UserError(f"The detector scores every post below {threshold}. Lower --dip_threshold.")
    return kept


def _summary(options: Preparation, report: dict[str, Any], funnel: steps.Funnel) -> str:
    linked_by = "text or image" if options.image_grouping else "text"
    method, largest = report["split"]["method"], report["split"]["largest_group"]
    lines = [funnel.table(), "", steps.statistics_table(report["statistics"], funnel.public), ""]
    lines.append(f"Split: {method}. Largest group of rows linked by {linked_by}: {largest}.")
    for split, shared in report["overlap"].items():
        lines.append(
            f"Of {shared['posts']} {split} rows, {shared['text_in_train']} have a training row's text "
            f"and {shared['image_in_train']} its image."
        )
    if steps.APART in funnel.steps:
        leaks = sum(row["not"] == steps.APART for row in funnel.dropped)
        lines.append(f"{leaks} training rows had a held-out row's text or image, and are left out.")
    table = options.output_dir / PREPARED_TABLE
    lines.append(f"Wrote {table}. dropped.jsonl lists the {len(funnel.dropped)} rows left out.")
    return "\n".join(lines)
