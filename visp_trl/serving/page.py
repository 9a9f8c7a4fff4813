"""The web page, and the requests that its script makes.

The browser holds the picture, the boxes and the completions, and sends what each request needs. So the server keeps
nothing between requests, and neither a cut connection nor a restart loses anything.
"""

import inspect
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from visp_trl.data.rows import with_images
from visp_trl.data.task import Task
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.scoring.inference import known_columns
from visp_trl.serving.chat_requests import MAX_COMPLETIONS
from visp_trl.serving.feedback import FeedbackFile, as_stored
from visp_trl.serving.prompts import check_fields, needs_image, takes_chats, takes_image, typed_fields
from visp_trl.serving.rounds import Round, generate_round
from visp_trl.serving.uploads import Upload, as_files
from visp_trl.serving.views import EXAMPLES, asset, preview, render
from visp_trl.serving.work_queue import Client, QueuedEndpoint, WorkQueue
from visp_trl.settings.schema import Length, Strength

MAX_PICTURE_BYTES = 35_000_000
"""As a data URL it must fit in a request."""

_LABELS = {"length": get_args(Length), "strength": get_args(Strength)}
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


class Picture(BaseModel):
    """A file of the user's as a data URL, or the index of an example."""

    name: str = ""
    url: str = ""
    example: int | None = Field(None, ge=0, lt=len(EXAMPLES))

    def upload(self) -> Upload:
        if self.example is None:
            return Upload.from_data_url(self.url, self.name)
        return Upload(EXAMPLES[self.example].file, EXAMPLES[self.example].path.read_bytes())


class Writing(BaseModel):
    """What the page held when Write was pressed."""

    picture: Picture | None = None
    fields: dict[str, str] = {}
    controls: dict[Literal["length", "strength"], str] = {}
    k: int = Field(1, ge=1)


class Preference(BaseModel):
    """A press of Pick as best, Save or Undo. `place` is the index of the completion, or of the typed pair."""

    action: Literal["pick", "undo_pick", "improve", "undo_typed"]
    round: Round
    picture: Picture | None = None
    place: int = 0
    text: str = ""


class Page:
    """The page for one model. `feedback` is where preferences are saved, and None collects none."""

    def __init__(self, generator: SarcasmGenerator, feedback: FeedbackFile | None) -> None:
        self.generator, self.feedback, self.processor = generator, feedback, generator.processor
        self.fields = typed_fields(self.processor)
        self.largest_k = max(MAX_COMPLETIONS, self.processor.decoding.k)
        if feedback:
            feedback.check_fields(self.fields)

    def routes(self, model_queue: WorkQueue, page_queue: WorkQueue) -> list[Route]:
        def post(path: str, queue: WorkQueue, schema: type[BaseModel], work: Callable[..., Any]) -> Route:
            endpoint = QueuedEndpoint(queue, lambda body: partial(work, schema.model_validate_json(body)))
            return Route(path, endpoint, methods=["POST"])

        return [
            Route("/", HTMLResponse(self.html(), headers={"Content-Security-Policy": _POLICY}), methods=["GET"]),
            Route("/page.js", Response(asset("page.js"), media_type="text/javascript"), methods=["GET"]),
            Route("/page.css", Response(asset("page.css"), media_type="text/css"), methods=["GET"]),
            post("/page/preview", page_queue, Picture, self.preview),
            post("/page/write", model_queue, Writing, self.write),
            post("/page/prefer", page_queue, Preference, self.prefer),
        ]

    def html(self) -> str:
        saved, template = self.processor.decoding, self.processor.prompt_template
        has_several = bool(self.generator.ranker is not None or self.feedback) and saved.method != "greedy"
        title = self.processor.task.page_title if template is None else Task.page_title
        return render(
            "page",
            title="Ask the model" if takes_chats(self.processor) else title,
            template=template,
            is_filtered=self.generator.toxicity_filter is not None,
            takes_image=takes_image(self.processor),
            needs_image=needs_image(self.processor),
            max_bytes=MAX_PICTURE_BYTES,
            examples=[(example, preview(example.path)) for example in EXAMPLES],
            fields=self.fields,
            has_several=has_several,
            k=saved.k if has_several or saved.method == "beam" else 1,
            largest_k=self.largest_k,
            controls={name: (_LABELS[name], getattr(saved, name)) for name in self.processor.controls},
        )

    def preview(self, picture: Picture, _: Client) -> dict[str, Any]:
        with as_files([picture.upload()]) as (image,):
            return {"preview": preview(image)}

    def write(self, writing: Writing, client: Client) -> dict[str, Any]:
        if writing.picture is None and needs_image(self.processor):
            raise UserError("Drop in a picture first.")
        if writing.k > self.largest_k:
            raise UserError(f"Ask for at most {self.largest_k} comments.")
        row = {name: as_stored(writing.fields.get(name, "")) for name in self.fields}
        check_fields(row, self.processor)
        with as_files([writing.picture.upload()] if writing.picture else []) as images:
            row, on_progress = with_images(row, images), lambda _: client.check_is_waiting()
            return self._shown(generate_round(self.generator, row, writing.k, writing.controls, on_progress))

    def prefer(self, preference: Preference, _: Client) -> dict[str, Any]:
        shown, feedback = preference.round, self.feedback
        columns = {*known_columns(self.processor), *(f"{part}_extractor" for part in self.processor.extractors)}
        if feedback is None or not {*self.fields} <= shown.row.keys() <= columns:
            raise UserError("Not saved, since the server was started again in another way. Reload the page.")
        with as_files([preference.picture.upload()] if preference.picture else []) as images:
            shown.row = with_images(shown.row, images)
            match preference.action:
                case "pick":
                    shown.pick(preference.place, feedback)
                case "undo_pick":
                    shown.undo_pick(feedback)
                case "improve":
                    shown.improve(preference.text, feedback)
                case "undo_typed":
                    shown.undo_typed(preference.place, feedback)
        return self._shown(shown)

    def _shown(self, shown: Round) -> dict[str, Any]:
        """The round for the browser to keep, without the image's path here, and its HTML."""
        rewards = self.generator.ranker.rewards if self.generator.ranker else []
        html = render(
            "results",
            round=shown,
            fields=list(self.fields),
            parts=[part for part in self.processor.extractors if shown.row.get(part) is not None],
            weights={reward.name: reward.weight for reward in rewards},
            meanings={reward.name: _summary(reward.function.code) for reward in rewards},
            feedback_name=self.feedback and self.feedback.path.name,
        )
        kept = asdict(replace(shown, row=with_images(shown.row, [])))
        return {"round": kept, "html": html, "can_improve": bool(self.feedback and shown.usable)}


def _summary(reward: Any) -> str:
    """What a reward measures: the first paragraph of its docstring."""
    return (inspect.unwrap(reward).__doc__ or "").strip().partition("\n\n")[0].replace("`", "")
