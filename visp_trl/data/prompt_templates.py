"""The columns that a prompt template asks of a table."""

from string import Formatter

from visp_trl.errors import UserError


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
