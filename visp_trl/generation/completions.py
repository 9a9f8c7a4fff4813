"""Generate completions for any number of rows: by sampling, greedily or with beams."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from visp_trl.context.extraction import fill_context
from visp_trl.data.controls import control_column
from visp_trl.data.images import ImageLike, load_image
from visp_trl.data.messages import Message, messages_of
from visp_trl.data.rows import Row, images_of, with_images
from visp_trl.data.tables.chats import prompt_cells
from visp_trl.errors import UserError
from visp_trl.generation.beams import beam_search
from visp_trl.generation.sampler import sample
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.processor import Decoding, PolicyProcessor, Rows
from visp_trl.runtime import autocast, derive_seed
from visp_trl.scoring.inference import known_columns

_ROWS_PER_BATCH, _SEQUENCES_PER_BATCH = 32, 160

Images = ImageLike | Sequence[ImageLike] | None
Prompt = str | Sequence[Message]


class Completions(NamedTuple):
    """The completions of some rows, as texts and as token ids, with `k` consecutive entries for each row."""

    texts: list[str]
    ids: list[list[int]]
    k: int

    def of_rows(self, rows: slice) -> "Completions":
        entries = slice(rows.start * self.k, rows.stop * self.k)
        return Completions(self.texts[entries], self.ids[entries], self.k)


class Progress(NamedTuple):
    """How far the generation for a batch of rows has come.

    Attributes:
        prompt_lengths: The tokens of each row's prompt, with those of its images.
        ids: The (rows × k, tokens) ids so far, in which what follows an end token means nothing. It is None before
            the first token, and throughout a beam search.
    """

    prompt_lengths: list[int]
    ids: torch.Tensor | None = None


OnProgress = Callable[[Progress], None]


def completions_per_row(decoding: Decoding) -> int:
    return 1 if decoding.method == "greedy" else decoding.k


def rows_per_batch(policy: Policy, k: int) -> int:
    limit = policy.rows_per_cpu_batch if policy.device.type == "cpu" else _ROWS_PER_BATCH
    return min(limit, max(1, _SEQUENCES_PER_BATCH // k))


def request_row(processor: PolicyProcessor, image: Images, prompt: Prompt | None, columns: Mapping[str, Any]) -> Row:
    """The row for one request: its images, its own prompt if it has one, and the template's other columns."""
    images = [] if image is None else list(image) if isinstance(image, list | tuple) else [image]
    if prompt is not None and not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise UserError("The prompt is empty.")
    cells = with_images({}, images) if prompt is None else prompt_cells(prompt, images)
    row = with_own_prompt({**columns, **with_images(cells, images_of(cells))}, processor)
    for each in images_of(row):
        load_image(each)
    _refuse_unused_columns(row, processor)
    return row


def with_own_prompt(row: Row, processor: PolicyProcessor) -> Row:
    """Make messages of a text `prompt` that the model's template has no place for, so that they replace it."""
    is_unread = isinstance(text := row.get("prompt"), str) and text.strip() and not processor.has_own_prompt(row)
    return row | {"prompt": messages_of(row, row["prompt"])} if is_unread else row


def _refuse_unused_columns(given: Mapping[str, Any], processor: PolicyProcessor) -> None:
    """Refuse a value that the prompt has no place for, since it would change nothing."""
    known = known_columns(processor) if processor.template_of(given) == processor.prompt_template else ["prompt"]
    given = {name: value for name, value in given.items() if name not in ("image", "images")}
    if unused := [name for name, value in given.items() if value not in (None, "", []) and name not in known]:
        raise UserError(
            f"This model's prompt has no `{unused[0]}`, so that would have no effect. Leave it out. "
            f"The prompt is made of: {', '.join(known)}."
        )


def prepare_rows(rows: Rows, processor: PolicyProcessor, decoding: Decoding, device: torch.device) -> list[Row]:
    """Check the rows, and add what their prompts need: the controls asked for, and the image context."""
    decoding.check_controls(processor.controls)
    asked = {control_column(control): getattr(decoding, control) for control in processor.controls}
    prepared = [with_own_prompt({**row, **asked}, processor) for row in rows]
    for row in prepared:
        if processor.template_of(row) != processor.prompt_template:  # its own prompt has no place for anything else
            row.update(dict.fromkeys(processor.extractors, ""))
        elif lacking := [column for column in processor.prompt_columns if column not in row]:
            raise UserError(f"This model's prompt needs `{lacking[0]}`. It is: {processor.prompt_template}")
        elif processor.needs_target and not str(row.get("target") or "").strip():
            raise UserError("The target is empty. Say what the completion should be about, such as `the weather`.")
    processor.check_rows(prepared)
    return fill_context(prepared, processor.extractors, device, task=processor.task)


@torch.no_grad()
def generate_completions(
    encoder: PromptEncoder,
    rows: Sequence[Row],
    decoding: Decoding,
    seed: int,
    precision: str,
    min_new_tokens: int = 1,
    first_row: int = 0,
    max_new_tokens: int | None = None,
    on_progress: OnProgress | None = None,
) -> Completions:
    """Generate `completions_per_row(decoding)` completions for each row, a batch at a time.

    Args:
        encoder: Holds the policy, and turns rows into its inputs.
        rows: As `prepare_rows` returns them.
        decoding: The method, k, temperature and top-k.
        seed: Each row's own seed is derived from this and its index, so batching changes nothing.
        precision: The mixed precision.
        min_new_tokens: No completion ends before it has so many tokens.
        first_row: The index of `rows[0]` in a table that is processed in parts.
        max_new_tokens: Replaces the saved limit, as far as the model has positions.
        on_progress: Called before each token. An error that it raises stops the generation.
    """
    policy, processor = encoder.policy, encoder.processor
    greedy = decoding.method == "greedy"
    k = completions_per_row(decoding)
    temperature = decoding.temperature if decoding.method == "sample" else 1.0
    rules = processor.sampling_rules(temperature, 1 if greedy else decoding.top_k, min_new_tokens)
    if max_new_tokens:
        rules = replace(rules, max_new_tokens=min([max_new_tokens, *map(processor.completion_room, rows)]))
    size = rows_per_batch(policy, k)
    ids: list[list[int]] = []
    for start in tqdm(range(0, len(rows), size), desc="Generating", delay=5, leave=False):
        batch = rows[start : start + size]
        inputs = encoder(batch)
        on_step = partial(_report, on_progress, processor.prompt_lengths(inputs)) if on_progress else None
        if on_step:
            on_step()
        with autocast(policy.device, precision):
            if decoding.method == "beam":
                ids += beam_search(policy, inputs, k, rules, on_step)
            else:
                seeds = [derive_seed(seed, first_row + start + offset) for offset in range(len(batch))]
                ids += sample(policy, inputs, k, rules, seeds, on_step).token_lists()
    return Completions(processor.decode(ids) if ids else [], ids, k)


def _report(on_progress: OnProgress, prompt_lengths: list[int], ids: torch.Tensor | None = None) -> None:
    on_progress(Progress(prompt_lengths, ids))
