"""What a prompt template says about the task."""

import re
from collections.abc import Collection, Sequence
from string import Formatter

from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import fold
from visp_trl.errors import UserError

_OURS = ("id", "target", "ocr", "caption", "objects")
_NO_FIELDS = {
    "image": "The model is shown the picture anyway.",
    **dict.fromkeys(("text", "chosen", "rejected"), "That is the answer, which a prompt must not give away."),
}


def is_sarcasm(template: str | None, uses_dip: bool = False) -> bool:
    """Whether the prompt asks for sarcasm, as the paper's does, or a sarcasm detector pays for it."""
    if template is None or uses_dip:
        return True
    wording = " ".join(text for text, *_ in Formatter().parse(template))
    wording = re.sub(r"\b(no|not|non|never|without|avoid|don't)\b[^.!?,;]*", "", wording, flags=re.IGNORECASE)
    return bool(re.search(r"\b(sarcas|irony\b|ironic)", wording, re.IGNORECASE))


def with_fields(rows: Sequence[Row], fields: Collection[str]) -> list[Row]:
    """Each column that is one of the fields in another letter case also goes by the field's name."""
    names = {fold(field): field for field in fields}
    return [{names[fold(title)]: cell for title, cell in row.items() if fold(title) in names} | row for row in rows]


def checked_template(template: str) -> str:
    """With one spelling for each field, and ours for the columns that we know: {Target} is {target}."""
    spellings = {name: name for name in _OURS}
    for field in template_fields(template):
        if why := _NO_FIELDS.get(fold(field)):
            raise UserError(f"--prompt_template cannot have the field {{{field}}}. {why} Remove it.")
        spellings.setdefault(fold(field), field)
    return "".join(
        text.replace("{", "{{").replace("}", "}}") + (f"{{{spellings[fold(field)]}}}" if field else "")
        for text, field, _, _ in Formatter().parse(template)
    )
