"""The page's layout, and what each of its events does."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from visp_trl.data.images import MAX_BYTES
from visp_trl.data.task import Task
from visp_trl.errors import UserError, first_line
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.rounds import Request, Round, generate_round, typed_fields
from visp_trl.serving.views import EXAMPLES, asset, preview, render
from visp_trl.settings.schema import Length, Strength

logger = logging.getLogger(__name__)

_PREVIEW_SIDE, _EXAMPLE_SIDE = 768, 192
_LABELS = {"length": get_args(Length), "strength": get_args(Strength)}
_EVERY_TIME: dict[str, Any] = {"trigger_mode": "multiple", "show_progress": "hidden"}
# What changes a session or draws it is quick, and runs in order. The model has its own queue, and holds none of it up.
_IN_TURN = {"concurrency_id": "page", "concurrency_limit": 1, **_EVERY_TIME}


@dataclass
class Session:
    """What one browser tab is showing."""

    image: Path | None = None
    request: Request | None = None
    """The last one since the image was chosen. An earlier one's completions are never shown."""

    @property
    def round(self) -> Round | None:
        return self.request.round if self.request else None


class Page:
    """The Gradio page. `build` lays it out, and the other public methods handle its events.

    Args:
        generator: The model to try.
        feedback: Where preferences are saved. None collects none.
        uploads: The folder of Gradio's uploads. A path outside it is refused.
    """

    def __init__(self, generator: SarcasmGenerator, feedback: FeedbackFile | None, uploads: Path) -> None:
        self.generator, self.feedback, self.uploads = generator, feedback, uploads
        self.processor = generator.processor
        self.fields = typed_fields(self.processor)
        if feedback:
            feedback.check_fields(self.fields)

    def build(self) -> gr.Blocks:
        with gr.Blocks(title="visp-trl", analytics_enabled=False, fill_width=True) as blocks:
            session = gr.State(Session())
            is_filtered = self.generator.toxicity_filter is not None
            template = self.processor.prompt_template
            title = self.processor.task.page_title if template is None else Task.page_title
            _html(render("heading", title=title, template=template, is_filtered=is_filtered))
            with gr.Row():
                with gr.Column(scale=2, min_width=280):
                    image = _html(_image_box(0), "picture.js", max_bytes=MAX_BYTES)
                    shown = [(example, preview(example.path, _EXAMPLE_SIDE)) for example in EXAMPLES]
                    examples = _html(render("examples", examples=shown), "examples.js")
                    boxes = {name: _text_box(name, required) for name, required in self.fields.items()}
                    button = gr.Button("Write", variant="primary")
                    options = self._options()
                with gr.Column(scale=3, min_width=280):
                    results = _html(self._results(Session()), "results.js")

            image.upload(self.take_upload, session, [image, results], **_IN_TURN)
            target = [boxes["target"]] if "target" in boxes else []
            examples.select(self.take_example, session, [image, results, *target], **_IN_TURN)
            presses = [button.click, *(box.submit for box in boxes.values())]
            pressed = gr.on(presses, None, js="() => window.vispPicture.arrival()", **_EVERY_TIME)
            requested = pressed.then(self.take_request, [session, *boxes.values(), *options], results, **_IN_TURN)
            generated = requested.then(self.generate, session, concurrency_limit=1, **_EVERY_TIME)
            generated.then(self.show, session, results, **_IN_TURN)
            if self.feedback:
                results.submit(self.prefer, session, results, **_IN_TURN | {"trigger_mode": "once"})
        return blocks

    def take_upload(self, session: Session, event: gr.EventData) -> list[str]:
        path = Path(event.path).resolve() if event.path else None
        if path and path.is_relative_to(self.uploads):  # the browser names it
            return self._take(session, path, event.choice)
        problem = f"{event.name} was not uploaded. The limit is {MAX_BYTES // 10**6} MB."
        return self._refuse(session, problem, event.choice)

    def take_example(self, session: Session, event: gr.EventData) -> list[str]:
        example = EXAMPLES[event.place]
        target = [example.target] if "target" in self.fields else []
        return self._take(session, example.path, event.choice) + target

    def take_request(self, session: Session, *values: Any) -> str:
        fields, (k, *labels) = dict(zip(self.fields, values, strict=False)), values[len(self.fields) :]
        controls = dict(zip(self.processor.controls, labels, strict=True))
        session.request = Request(session.image, fields, int(k), controls)
        return self.show(session)

    def generate(self, session: Session) -> None:
        """Generate for the session's last request, so those that it replaced while they waited cost nothing."""
        request = session.request
        if not (request and request.is_waiting):
            return
        try:
            if request.image is None:
                raise UserError("Drop in a picture first.")
            request.round = generate_round(self.generator, request.image, request.fields, request.k, request.controls)
        except UserError as error:
            request.problem = str(error)
        except Exception as error:  # or the page would wait for ever
            logger.exception("Writing failed.")
            request.problem = f"Writing failed: {first_line(error)}"

    def show(self, session: Session) -> str:
        return self._results(session, problem=session.request.problem if session.request else "")

    def prefer(self, session: Session, event: gr.EventData) -> str:
        """Save the completion that the user picked or typed."""
        assert self.feedback
        try:
            if session.round is None or session.round.id != event.round:
                raise UserError("Not saved, since those comments have been replaced.")
            if event.place is None:
                session.round.improve(event.text, self.feedback)
            else:
                session.round.pick(event.place, self.feedback)
        except UserError as error:
            return self._results(session, problem=str(error), draft=event.text)
        draft = "" if event.place is None else event.text
        return self._results(session, saved=f"Saved to {self.feedback.path.name}.", draft=draft)

    def _take(self, session: Session, path: Path, choice: int) -> list[str]:
        try:
            shown = preview(path, _PREVIEW_SIDE)
        except UserError as error:
            return self._refuse(session, f"The {str(error).replace(str(path), path.name).rstrip('.')}.", choice)
        session.image, session.request = path, None
        return [_image_box(choice, shown), self._results(session)]

    def _refuse(self, session: Session, problem: str, choice: int) -> list[str]:
        session.image = session.request = None
        return [_image_box(choice, problem=problem), self._results(session)]

    def _results(self, session: Session, problem: str = "", saved: str = "", draft: str = "") -> str:
        return render(
            "results",
            is_writing=bool(session.request and session.request.is_waiting),
            round=session.round,
            fields=list(self.fields),
            parts=list(self.processor.extractors),
            is_ranked=self.generator.ranker is not None,
            collects=self.feedback is not None,
            problem=problem,
            saved=saved,
            draft=draft,
        )

    def _options(self) -> list[gr.components.Component]:
        """The inputs for the number of completions and for the model's controls."""
        saved, controls = self.processor.decoding, self.processor.controls
        has_several = bool(self.generator.ranker is not None or self.feedback) and saved.method != "greedy"
        k = saved.k if has_several or saved.method == "beam" else 1
        with gr.Group(visible=has_several or bool(controls)):
            return [
                gr.Slider(1, max(32, k), k, step=1, label="Comments", visible=has_several, buttons=[]),
                *(gr.Radio(_LABELS[name], value=getattr(saved, name), label=name.title()) for name in controls),
            ]


def _image_box(choice: int, shown: str = "", problem: str = "") -> str:
    """`choice` is the browser's count of the images chosen, by which it knows that the last has arrived."""
    return render("picture", choice=choice, preview=shown, problem=problem)


def _text_box(name: str, required: bool) -> gr.Textbox:
    label = name.replace("_", " ").capitalize() + ("" if required else " (optional)")
    return gr.Textbox("", label=label, placeholder="What the comment is about" if name == "target" else "", max_lines=4)


def _html(content: str, script: str | None = None, **props: Any) -> gr.HTML:
    return gr.HTML(content, js_on_load=script and asset(script), apply_default_css=False, **props)
