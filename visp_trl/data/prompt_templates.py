"""Check a prompt template, and find the columns that it asks of a table."""

from collections.abc import Collection, Sequence
from string import Formatter

from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text, fold
from visp_trl.errors import UserError

_OURS = ("id", "target", "ocr", "caption", "objects")
_NO_FIELDS = {
    "image": "The model is shown the picture anyway.",
    **dict.fromkeys(("text", "chosen", "rejected"), "That is the answer, which a prompt must not give away."),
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


def on_one_line(cell: object) -> str:
    """A cell as a prompt without a template shows it: on one line, and with each item of a list once."""
    distinct = list(dict.fromkeys(map(as_text, cell))) if isinstance(cell, list | tuple) else cell
    return " ".join(as_text(distinct).split())
