"""`visp generate --model llm:MODEL`: a model behind an endpoint writes the completions that a small one will learn."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.examples import read_examples
from visp_trl.data.images import load_image, pixel_digest
from visp_trl.data.listing import listed
from visp_trl.data.messages import OWN_PROMPT, Message, has_prompts, messages_of
from visp_trl.data.prompt_templates import checked_template, refuse_unread_prompts, template_fields
from visp_trl.data.rows import ASKED, OTHER_TEXTS, PAIR, Row, images_of
from visp_trl.data.tables.cells import whole_characters
from visp_trl.errors import UserError
from visp_trl.jobs.partial_output import PART_SIZE
from visp_trl.policies.prompts import build_prompt
from visp_trl.runtime import derive_seed
from visp_trl.scoring.llm.cache import AnswerCache
from visp_trl.scoring.llm.endpoint import Endpoint, Request
from visp_trl.scoring.tables import TableJob
from visp_trl.settings.reward_options import TEACHER, EndpointOptions, RewardOptions, checked, read_options
from visp_trl.settings.schema import PARTS
from visp_trl.storage import digest, json_lines, write_text

logger = logging.getLogger(__name__)

# The default prompt is worded for a model that has learnt the form. A stock one would offer a list, and explain it.
_BRIEFLY = "Answer with one comment of one or two short sentences, and nothing else: no quotes, list or explanation."
_OTHER_ANSWERS = (*PAIR, OTHER_TEXTS, ASKED)


class Sample(NamedTuple):
    """One completion to ask for."""

    row: Row
    """The row that it will be saved in."""
    messages: list[Message]
    repeat: int
    """From 1, how often this question has come up, so that each time gets an answer of its own."""


class Teacher:
    """Writes completions through an OpenAI-compatible endpoint.

    Args:
        model: The endpoint's name for the model.
        options: What `--reward_options` gave, with the endpoint's under `llm`.
        device: Where the extractors run.
        extractors: The tool for each part of the prompt that the user named one for.
        k: Completions for each row.
        seed: Is sent to the server. With another, the cached answers do not count.
        prompt_template: By default the rows' own prompts, or else that of the default task.
        system_prompt: Opens each conversation that has none.
        temperature: By default the server's.
        max_new_tokens: Is sent as `max_tokens`.
    """

    def __init__(
        self,
        model: str,
        options: RewardOptions | str | None,
        device: torch.device,
        extractors: Mapping[str, str],
        *,
        k: int = 1,
        seed: int | None = None,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        self.options = _endpoint_options(model, options, {"temperature": temperature, "max_tokens": max_new_tokens})
        self.endpoint = Endpoint(model, self.options, "teacher", is_greedy=False)
        self.device, self.extractors, self.k, self.seed, self.system_prompt = device, extractors, k, seed, system_prompt
        self.template = None if prompt_template is None else checked_template(prompt_template)
        self.columns = [name for name in template_fields(self.template or "") if name not in PARTS]
        self.sees_images = self.options.picture is not False
        self._cache = AnswerCache(
            TEACHER if self.options.cache else None, lambda text: isinstance(text, str) and text != ""
        )

    def answer(self, row: Row) -> list[str]:
        """The completions for a single request."""
        template = self._template_for([row])
        fields = ["target", *PARTS] if template is None else template_fields(template)
        if unused := [name for name in row if name not in ("image", "images", *fields)]:
            raise UserError(
                f"The prompt has no `{unused[0]}`, so that would have no effect. Name it in --prompt_template."
            )
        if lacking := [name for name in self.columns if name not in row]:
            raise UserError(f"--prompt_template needs --field {lacking[0]}=VALUE.")
        if not (texts := list(filter(None, self._completions(self._samples([row]))))):
            raise UserError("The teacher gave no answer.")
        return texts

    def write_table(self, data: str, output: str, *, split: str | None, overwrite: bool, **table_options: Any) -> None:
        """Save a table's rows with the teacher's completions as their `text`. A stopped call goes on where it was.

        Args:
            data: A table, or a folder of photos.
            output: The JSON Lines file. It gets a row for each completion, and none for a question with no answer.
            split: Takes only these rows of the table's own split.
            overwrite: Replace a finished output, or another job's part of one.
            **table_options: `columns`, `skip_bad_rows` and `fetch_images`.
        """
        job = TableJob(data, output, overwrite, None, (), None, list(self.extractors.values()))
        rows = read_examples(data, ("image",), fields=self.columns, any_images=True, **table_options)
        job.protect_images(rows)
        if split and not (rows := [row for row in rows if row.get("split") == split]):
            raise UserError(f"No row of {data} is marked as {split}. Give it a `split` column, or drop --split.")
        samples = self._samples(rows)

        def lines(part: slice, _: int) -> list[dict[str, Any]]:
            texts = self._completions(samples[part])
            return [
                row | {"text": text, "prediction": text} for (row, _, _), text in zip(samples[part], texts, strict=True)
            ]

        asked: dict[str, Any] = {"model": self.endpoint.model, "k": self.k, "prompt_template": self.template}
        asked["system_prompt"] = self.system_prompt
        asked["reward_options"] = self.options.model_dump(include={"url", "request", "picture", "picture_size"})
        job.write([row for row, _, _ in samples], asked, lines, PART_SIZE, self.seed)
        _drop_unanswered(Path(output).expanduser())

    def _template_for(self, rows: Sequence[Row]) -> str | None:
        template = OWN_PROMPT if self.template is None and has_prompts(rows) else self.template
        refuse_unread_prompts(rows, template)
        return template

    def _samples(self, rows: Sequence[Row]) -> list[Sample]:
        """What to ask: k samples of each row."""
        template = self._template_for(rows)
        if template is None:
            parts = [part for part in PARTS if part in self.extractors or any(row.get(part) for row in rows)]
        else:
            parts = [name for name in template_fields(template) if name in PARTS]
        if idle := sorted(self.extractors.keys() - parts):
            raise UserError(f"--{idle[0]}_extractor would have no effect. Put {{{idle[0]}}} in --prompt_template.")
        self._check_rows(rows, template, is_described=bool(parts or self.columns))
        extractors = choose_extractors(parts, self.extractors, rows)
        system_prompt = self.system_prompt or (_BRIEFLY if template is None else None)
        samples, times_asked, ids = [], Counter[str](), {row.get("id") for row in rows}
        for row in fill_context(rows, extractors, self.device, task=None):
            messages = messages_of(row, build_prompt(row, parts, (), template), system_prompt)
            kept = {name: cell for name, cell in row.items() if name not in _OTHER_ANSWERS}
            for number in range(1, self.k + 1):
                times_asked[question := digest(messages, images_of(row))] += 1
                sample_id = f"{row.get('id')}" + (f"#{number}" if number > 1 else "")
                while number > 1 and sample_id in ids:
                    sample_id += "#"
                samples.append(Sample(kept | {"id": sample_id}, messages, times_asked[question]))
        return samples

    def _check_rows(self, rows: Sequence[Row], template: str | None, is_described: bool) -> None:
        for row in rows:
            has_images, name = bool(images_of(row)), row.get("id", "the request")
            if template == OWN_PROMPT and not has_prompts([row]):
                raise UserError(f"The prompt of {name} is empty.")
            if self.options.picture and not has_images:
                raise UserError(f"`picture: true` asks for an image, and {name} has none.")
            if has_images and not (self.sees_images or is_described):
                raise UserError(
                    "With `picture: false`, the teacher would know nothing of the images. Tell it what they show, "
                    "with a `caption` or with --caption_extractor."
                )

    def _completions(self, samples: Sequence[Sample]) -> list[str]:
        """Each sample's completion, which is empty where the teacher gave none."""

        @cache
        def shown(path: str) -> tuple[Image.Image, str]:
            image = load_image(path)
            image.thumbnail((self.options.picture_size,) * 2)
            return image, pixel_digest(image)

        keys, requests = [], {}
        for row, messages, repeat in samples:
            images = [shown(path) for path in images_of(row)] if self.sees_images else []
            turns = messages if self.sees_images else list(map(_without_images, messages))
            keys.append(digest(self.endpoint.fingerprint, turns, [seen for _, seen in images], repeat, self.seed))
            # Under one seed, a server would give every repeat the same answer.
            fields = {} if self.seed is None else {"seed": derive_seed(self.seed, repeat) % 2**31}
            requests[keys[-1]] = Request(turns, [image for image, _ in images], fields)
        answers = self._cache.answers(requests, self._ask, "Writing")
        return [answers[key] for key in keys]

    def _ask(self, requests: Sequence[Request]) -> Iterator[tuple[int, str]]:
        for index, answer in self.endpoint.answers(requests):
            text = whole_characters(answer or "").rpartition("</think>")[2].strip()
            yield index, "" if text.startswith("<think>") else text


def _endpoint_options(model: str, given: RewardOptions | str | None, fields: Mapping[str, Any]) -> EndpointOptions:
    """Check the teacher's options, and add to their `request` those of `fields` that a flag set."""
    by_name = read_options(given)
    options = checked(EndpointOptions, by_name.pop(TEACHER, {}), TEACHER)
    if by_name or not (model and options.url):
        raise UserError(
            f"A teacher needs a model's name and an endpoint, and takes no other model's options: --model "
            f"{TEACHER}:my-model --reward_options '{{{TEACHER}: {{url: http://localhost:8000/v1}}}}'."
        )
    fields = {name: value for name, value in fields.items() if value is not None}
    if twice := sorted(fields.keys() & options.request.keys()):
        raise UserError(f"`{twice[0]}` is given by a flag, and again in the teacher's `request`. Keep one.")
    return options.model_copy(update={"request": options.request | fields})


def _without_images(turn: Message) -> Message:
    return turn | {"content": [part for part in turn["content"] if part["type"] == "text"]}


def _drop_unanswered(output: Path) -> None:
    """Take out the rows with no completion, which training would refuse. Until now, they held a resumed job's place."""
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    answered = [row for row in rows if row["text"]]
    if not answered:
        output.unlink()
        raise UserError(f"The teacher answered none of the {len(rows)} questions, so {output} is not written.")
    if len(answered) < len(rows):
        write_text(output, json_lines(answered))
        logger.warning(
            "%d of %d questions got no answer, and are left out: %s. --overwrite asks them again.",
            *(len(rows) - len(answered), len(rows), listed([row["id"] for row in rows if not row["text"]], ", ")),
        )
    logger.info("%s has %d model-written completions. Learn them with `visp train --data`.", output, len(answered))
