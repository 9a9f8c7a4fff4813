"""Check the templates of a prompt and of a completion, and find the columns that they ask of a table."""

import json
from collections.abc import Collection, Sequence
from string import Formatter

from visp_trl.data.messages import has_prompts
from visp_trl.data.rows import PAIR, Row
from visp_trl.data.tables.cells import as_text, fold, is_blank
from visp_trl.errors import UserError

_OURS = ("id", "prompt", "target", "ocr", "caption", "objects")
_NO_FIELDS = {
    **dict.fromkeys(("image", "images"), "The model is shown the image anyway."),
    **dict.fromkeys(("text", "completion", *PAIR), "That is the answer, which a prompt must not give away."),
    **dict.fromkeys(("messages", "conversations"), "{prompt} stands for the text of the user's last turn."),
}


def template_fields(template: str) -> list[str]:
    """The columns that a template names."""
    advice = "Write a column's name in braces, as in {target}, and double a brace that is only text."
    try:
        fields = [(name, spec or conversion) for _, name, spec, conversion in Formatter().parse(template)]
    except ValueError as error:
        raise UserError(f"The prompt template cannot be read: {error}. {advice}") from None
    if any(name == "" or extra for name, extra in fields):
        raise UserError(f"The prompt template has a field that is not just a name. {advice}")
    return list(dict.fromkeys(name for name, _ in fields if name))


def with_fields(rows: Sequence[Row], fields: Collection[str]) -> list[Row]:
    """Add under a field's name each column that is that field in another letter case."""
    names = {fold(field): field for field in fields}
    return [{names[fold(title)]: cell for title, cell in row.items() if fold(title) in names} | row for row in rows]


def checked_template(template: str) -> str:
    """Check a template, and give each field one spelling, which is ours for a known column: {Target} is {target}."""
    spellings = {name: name for name in _OURS}
    for field in template_fields(template):
        if why := _NO_FIELDS.get(fold(field)):
            raise UserError(f"--prompt_template cannot have the field {{{field}}}. {why} Remove it.")
        spellings.setdefault(fold(field), field)
    return "".join(
        text.replace("{", "{{").replace("}", "}}") + (f"{{{spellings[fold(field)]}}}" if field else "")
        for text, field, _, _ in Formatter().parse(template)
    )


def refuse_unread_prompts(rows: Sequence[Row], template: str | None) -> None:
    """Refuse to train on a table with prompts under a template that has no place for them."""
    if has_prompts(rows) and "prompt" not in template_fields(template or ""):
        raise UserError(
            "The table has prompts, and the model's prompt template has no {prompt} for them. Put that field in "
            "--prompt_template, or give no template. If the model is not to see that column, rename it."
        )


def completion_fields(template: str) -> list[str]:
    """The columns that a completion template names."""
    advice = "Write a column's name in braces, as in {answer} or {answer:json}, and double a brace that is only text."
    try:
        fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
    except ValueError as error:
        raise UserError(f"--completion_template cannot be read: {error}. {advice}") from None
    if not fields or any(not name or spec not in ("", "json") or conversion for name, spec, conversion in fields):
        raise UserError(f"--completion_template has no field, or one that is not understood. {advice}")
    return [str(name) for name, *_ in fields]


def filled_completion(template: str, row: Row) -> str:
    """The reference completion that a template makes of a row. `{name:json}` writes a cell as JSON."""
    cells, pieces = {fold(name): cell for name, cell in row.items()}, []
    for text, field, spec, _ in Formatter().parse(template):
        cell = cells.get(fold(field)) if field else None
        if field and not spec and is_blank(cell):
            raise UserError(f"`{field}` is empty, and --completion_template names it")
        pieces += [text, json.dumps(cell, ensure_ascii=False, default=str) if spec else as_text(cell)]
    return "".join(pieces)


def on_one_line(cell: object) -> str:
    """A cell as a prompt without a template shows it: on one line, and with each item of a list once."""
    distinct = list(dict.fromkeys(map(as_text, cell))) if isinstance(cell, list | tuple) else cell
    return " ".join(as_text(distinct).split())
