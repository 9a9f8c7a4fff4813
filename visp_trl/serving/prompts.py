"""What a user must give a model's prompt, and the checks of it that the API and the page share."""

from dataclasses import replace

from visp_trl.context.extraction import fill_context
from visp_trl.data.messages import OWN_PROMPT
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import Chat
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.saved_model import SavedModel
from visp_trl.policies.loading import is_stock
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.serving.refusals import Refusal

MAX_CHARACTERS = 200_000
"""Of a request's text. It bounds the time that the tokenizer takes to find that a prompt is too long."""


def as_served(model: SavedModel) -> SavedModel:
    """A stock model has no prompt of its own, so it is served as a chat model unless it is given a template."""
    if model.prompting.get("prompt_template") is not None or not is_stock(model.name):
        return model
    return replace(model, prompting={**model.prompting, "task": Chat.name, "prompt_template": OWN_PROMPT})


def typed_fields(processor: PolicyProcessor) -> dict[str, bool]:
    """The parts of the prompt that the user types, and whether each is required."""
    names = ["target"] if processor.prompt_template is None else processor.prompt_columns
    return {name: name != "target" or processor.needs_target for name in names if name != "image"}


def takes_chats(processor: PolicyProcessor) -> bool:
    """Whether the model learnt from its rows' own prompts, and so gets a conversation as it is."""
    return "prompt" in processor.prompt_columns


def needs_image(processor: PolicyProcessor) -> bool:
    """Whether the prompt asks nothing without one. A template's fields may hold the whole question."""
    return takes_image(processor) and not processor.prompt_columns


def takes_image(processor: PolicyProcessor) -> bool:
    return processor.sees_images or bool(processor.extractors)


def check_fields(row: Row, processor: PolicyProcessor) -> None:
    """Refuse a row that lacks a field, or has far too much text. It needs no tokenizer, so any thread may call it."""
    if empty := [name for name, required in typed_fields(processor).items() if required and not as_text(row.get(name))]:
        raise UserError(f"The {empty[0]} is empty, and this model's prompt needs it.")
    if len(str(row)) > MAX_CHARACTERS:
        raise Refusal(f"The text is over the limit of {MAX_CHARACTERS:,} characters.", code="context_length_exceeded")


def with_context(row: Row, generator: SarcasmGenerator) -> Row:
    """Check that the model can take the row, and add what its prompt reads from the image. None of that is cached."""
    processor = generator.processor
    processor.check_rows([row])
    if processor.template_of(row) != processor.prompt_template:
        return row
    return fill_context([row], processor.extractors, generator.model.device, task=processor.task, keep=False)[0]
