"""The reward `llm_judge`: a language model rates each completion by a rubric."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from visp_trl.data.images import load_image, pixel_digest
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.messages import messages_of
from visp_trl.data.rows import Row, images_of
from visp_trl.errors import UserError, did_you_mean
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import public_name
from visp_trl.scoring.calling import also_for_trl, one_image_each
from visp_trl.scoring.llm.cache import AnswerCache
from visp_trl.scoring.llm.endpoint import Endpoint, Request
from visp_trl.scoring.llm.local import LocalModel
from visp_trl.scoring.llm.rubric import Question, Rubric, read_rating, rubric_columns
from visp_trl.scoring.reward import Reads, Reward, weights_size
from visp_trl.settings.reward_options import LLM_JUDGE, JudgeOptions, Options
from visp_trl.storage import digest

logger = logging.getLogger(__name__)

_ROWS_PER_CALL = 256


class ServedModel(Endpoint):
    """Rates as `LocalModel` does, by asking an endpoint."""

    sees_images = True
    reserved = ()

    def __init__(self, model: str, options: JudgeOptions) -> None:
        super().__init__(model, options, "judge", is_greedy=True)
        self.scale = options.scale

    def ratings(self, questions: Sequence[Question]) -> Iterator[tuple[int, float | None]]:
        """Each question's index and rating, as they arrive."""
        requests = [Request(messages_of({"image": image}, text), [image] if image else []) for text, image in questions]
        for index, answer in self.answers(requests):
            yield index, read_rating(answer or "", self.scale)


class LLMJudge(Reward):
    """A model's rating by a rubric, from 0 (worst) to 1 (best), or None where its answer is no rating."""

    kind = LLM_JUDGE
    options_class = JudgeOptions
    takes_model = True
    always_applies = True
    display_name = LLM_JUDGE
    tokenizer = None
    """A report checks that a classifier's can read its texts. A language model reads any."""

    def __init__(self, model: str, options: JudgeOptions, device: torch.device, precision: str = "no") -> None:
        if not model:
            raise UserError(
                f"Name the judge's model, as in {LLM_JUDGE}:HuggingFaceTB/SmolVLM-500M-Instruct. With the option `url` "
                "it is the endpoint's name for it."
            )
        self.model_name, self.options = model, options
        self.waits, self.served_model = bool(options.url), model if options.url else None
        self.rater = ServedModel(model, options) if options.url else _local_model(model, options, device, precision)
        if options.picture and not self.rater.sees_images:
            raise UserError(f"`{model}` reads no images. Choose a vision-language judge, or drop `picture: true`.")
        self.sees_images = self.rater.sees_images and options.picture is not False
        self.rubric = Rubric(options.rubric, options.scale, self.rater.reserved)
        self.reads = Reads(required=rubric_columns(options.rubric))
        self.rated = self.unparsed = 0

    @classmethod
    def load(cls, model: str, options: JudgeOptions, device: torch.device, precision: str) -> Self:
        return cls(model, options, device, precision)

    def provenance(self) -> Provenance:
        """Identify the model by its weights and by its public name, as it may be local here and served there."""
        if isinstance(self.rater, ServedModel):
            return Provenance(reward_models=frozenset([_name_identity(self.model_name)]))
        hub_id = HubId.parse(self.model_name)
        by_name = [_name_identity(hub_id.repo)] if hub_id and not hub_id.subfolder else []
        return Provenance(reward_models=frozenset([self.rater.identity, self.rater.weights_hash, *by_name]))

    def describe(self, quality: str) -> str:
        """What the judge's figure means, for a report. Its rubric says what is rated, whatever the task's `quality`."""
        seen = "with" if self.sees_images else "without"
        return (
            f"mean rating by {public_name(self.model_name)}, {seen} the picture, from 1 to {self.options.scale} and "
            f"scaled to run from 0 to 1; its rubric is: {self.rubric.text}"
        )

    def save_pretrained(self, folder: Path) -> None:
        if isinstance(self.rater, LocalModel):
            self.rater.save_pretrained(folder)

    def saved_size(self) -> int:
        return weights_size(self.rater.model) if isinstance(self.rater, LocalModel) else 0

    def options_to_save(self, given: Options) -> Options:
        """All its options, even the defaults, so that a later release's rubric does not change a saved ranker."""
        return self.options.model_dump()

    @classmethod
    def columns_named_in(cls, options: Options) -> frozenset[str]:
        return rubric_columns(str(options.get("rubric", "")))

    def try_out(self, rows: Sequence[Row]) -> None:
        self.on_rows(rows, [row.get("text") or "A comment." for row in rows])

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[Any], **columns: Any) -> list[float | None]:
        texts = [self.rubric.question(row) for row in self._rows(completions, columns)]
        shown = self._shown_images(images)
        keys = [digest(self.rater.fingerprint, text, seen) for text, (_, seen) in zip(texts, shown, strict=True)]
        questions = {key: Question(text, image) for key, text, (image, _) in zip(keys, texts, shown, strict=True)}
        ratings = self._ratings(questions)
        scores = [self._scaled(ratings.get(key)) for key in keys]
        self._count(scores, columns)
        return scores

    def on_rows(self, rows: Sequence[Row], completions: Sequence[str]) -> list[float | None]:
        """Rate one completion for each row, a part at a time, since their images are held in memory."""
        scores: list[float | None] = []
        for start in range(0, len(rows), _ROWS_PER_CALL):
            part = slice(start, start + _ROWS_PER_CALL)
            columns: dict[str, Any] = {name: [row.get(name) for row in rows[part]] for name in set().union(*rows[part])}
            images = [row.get("image") or tuple(images_of(row)) or None for row in rows[part]]
            if "prompt" in columns:
                columns["prompts"] = [prompt or "" for prompt in columns["prompt"]]
            columns.update(completions=list(completions[part]), images=images)
            scores += self(**columns)
        return scores

    def _scaled(self, rating: float | None) -> float | None:
        return None if rating is None else (rating - 1) / (self.options.scale - 1)

    def _rows(self, completions: list[str], columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        count = len(completions)
        cells = {name: column for name, column in columns.items() if isinstance(column, list) and len(column) == count}
        cells |= {"comment": completions} | ({"prompt": cells["prompts"]} if "prompts" in cells else {})
        if lacking := [name for name in self.rubric.fields if name not in cells]:
            raise UserError(
                f"The rubric of `{self.display_name}` has the field {{{lacking[0]}}}, and these rows have no such "
                f"column.{did_you_mean(lacking[0], cells)} Add it, or change the rubric."
            )
        return [{name: column[index] for name, column in cells.items()} for index in range(count)]

    def _shown_images(self, images: Sequence[Any]) -> list[tuple[Image.Image | None, str | None]]:
        """What the judge is shown, and a hash of it."""
        if not self.sees_images:
            return [(None, None)] * len(images)
        one_image_each(self.display_name, [image for image in images if self.options.picture or image is not None])
        shown: dict[int, tuple[Image.Image | None, str | None]] = {id(None): (None, None)}
        for key, image in {id(image): image for image in images if image is not None}.items():
            small = load_image(image)
            small.thumbnail((self.options.picture_size,) * 2)
            shown[key] = small, pixel_digest(small)
        return [shown[id(image)] for image in images]

    def _ratings(self, questions: Mapping[str, Question]) -> dict[str, float | None]:
        """Ask for what is not cached. The cache holds hashes and numbers alone: no text, address or key."""

        def is_rating(value: Any) -> bool:
            return type(value) in (int, float) and 1 <= value <= self.options.scale

        cache = AnswerCache(LLM_JUDGE if self.options.cache else None, is_rating)
        return cache.answers(questions, self.rater.ratings, "Judging")

    def _count(self, scores: list[float | None], hooks: Mapping[str, Any]) -> None:
        self.rated, self.unparsed = self.rated + len(scores), self.unparsed + scores.count(None)
        if log_metric := hooks.get("log_metric"):
            for score in scores:
                log_metric(f"{self.display_name}/unparsed", float(score is None))
        is_training = getattr(hooks.get("trainer_state"), "global_step", 0) > 0
        if None in scores and not is_training:
            message = "`%s` has given no rating for %d of %d completions, which have no score from it."
            logger.warning(message, self.display_name, self.unparsed, self.rated)


def _local_model(name: str, options: JudgeOptions, device: torch.device, precision: str) -> LocalModel:
    try:
        return LocalModel(name, options.scale, device, precision)
    except UserError as error:
        raise UserError(f"{error} For an endpoint's model, give its `url` in --reward_options.") from None


def _name_identity(model: str) -> str:
    return digest(LLM_JUDGE, model.rstrip("/").rpartition("/")[2].lower())
