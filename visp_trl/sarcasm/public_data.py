"""Read MSTI and MORE+ as their authors published them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from visp_trl.data.tables.cells import id_key
from visp_trl.data.tables.reading import Record, read_table, read_text
from visp_trl.errors import UserError


def read_more_plus(folder: Path, image_folders: Sequence[Path]) -> list[Record]:
    """The posts of MORE+'s three tables, each with its picture from the first of `image_folders` that has it."""
    records = []
    for name in ("train_df.tsv", "val_df.tsv", "test_df.tsv"):
        path = _required(folder, name, "MORE+")
        for record in read_table(path, ("pid", "text", "target_of_sarcasm"), has_columns_flag=False):
            pid = id_key(record.cells["pid"])
            cells = {"id": pid, "text": record.cells["text"], "target": record.cells["target_of_sarcasm"]}
            image = _find_image([pid], image_folders or [folder / "images"])
            cells |= {"image": image, "source": "more_plus", "source_ids": [pid]}
            records.append(Record(record.place, folder, cells))
    return records


def read_msti(folder: Path, image_folders: Sequence[Path]) -> list[Record]:
    """MSTI's posts. An `image_ids.csv` of `msti_id` and `post_id` in the folder finds pictures by post id too."""
    post_ids = {}
    if (folder / "image_ids.csv").exists():
        pairs = read_table(folder / "image_ids.csv", ("msti_id", "post_id"), has_columns_flag=False)
        post_ids = {id_key(pair.cells["msti_id"]): id_key(pair.cells["post_id"]) for pair in pairs}
    records = []
    for name in ("train", "val", "test"):
        path = _required(folder, name, "MSTI")
        for line, image_id, tagged in _msti_posts(path):
            known_ids = [post_ids[image_id]] if image_id in post_ids else []
            cells = {
                "id": f"msti-{image_id}",
                "text": " ".join(token for token, _ in tagged),
                "target": ", ".join(dict.fromkeys(_spans(tagged))),
                "image": _find_image([image_id, *known_ids], image_folders or [folder / "images"]),
                "source": "msti",
                "source_ids": known_ids,
            }
            records.append(Record(f"{path} line {line}", folder, cells))
    return records


def _required(folder: Path, name: str, source: str) -> Path:
    if not (folder / name).is_file():
        raise UserError(f"{folder} is not {source} as published: it has no file `{name}`.")
    return folder / name


def _find_image(names: Sequence[str], folders: Sequence[Path]) -> str:
    paths = [(folder / f"{name}.jpg").absolute() for name in names for folder in folders]
    return str(next((path for path in paths if path.is_file()), paths[0]))


def _msti_posts(path: Path) -> list[tuple[int, str, list[tuple[str, str]]]]:
    posts: list[tuple[int, str, list[tuple[str, str]]]] = []
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        *token, tag = line.split() or [""]
        if line.startswith("IMGID:"):
            posts.append((number, line.removeprefix("IMGID:").strip(), []))
        elif posts and tag in ("O", "B-S", "I-S"):
            posts[-1][2].append((" ".join(token), tag))
        elif line:
            raise UserError(f"{path} line {number} is neither `IMGID:...` nor a token and its tag (O, B-S or I-S).")
    return posts


def _spans(tagged: list[tuple[str, str]]) -> Iterator[str]:
    """The tagged targets. An `I-S` with no `B-S` before it opens one too."""
    span: list[str] = []
    for token, tag in [*tagged, ("", "O")]:
        if span and tag != "I-S":
            yield " ".join(span)
            span = []
        if tag != "O":
            span.append(token)
