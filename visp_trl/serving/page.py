"""The page's layout, and what each of its events does."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from visp_trl.data.images import MAX_BYTES
from visp_trl.errors import UserError, first_line
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.serving.examples import EXAMPLES
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.rounds import Press, Round, typed_fields, write_round
from visp_trl.serving.views import asset, preview, render
from visp_trl.settings.schema import Length, Strength

logger = logging.getLogger(__name__)

_PREVIEW_SIDE, _EXAMPLE_SIDE = 768, 192
_LABELS = {"length": get_args(Length), "strength": get_args(Strength)}
_EVERY_TIME: dict[str, Any] = {"trigger_mode": "multiple", "show_progress": "hidden"}
# What changes a visit or draws it is quick, and runs in order. The model has its own queue, and holds none of it up.
_IN_TURN = {"concurrency_id": "page", "concurrency_limit": 1, **_EVERY_TIME}


@dataclass
class Visit:
    """What one browser tab is showing."""

    picture: Path | None = None
    press: Press | None = None
    """The last one since the picture was chosen. What an earlier one wrote is never shown."""

    @property
    def round(self) -> Round | None:
        return self.press.round if self.press else None


class Page:
    def __init__(self, generator: SarcasmGenerator, feedback: FeedbackFile | None, uploads: Path) -> None:
        self.generator, self.feedback, self.uploads = generator, feedback, uploads
        self.processor = generator.processor
        self.fields = typed_fields(self.processor)
        if feedback:
            feedback.check_fields(self.fields)

    def build(self) -> Any:
        with gr.Blocks(title="visp-trl", analytics_enabled=False, fill_width=True) as blocks:
            visit = gr.State(Visit())
            is_filtered = self.generator.toxicity_filter is not None
            _html(render("heading", template=self.processor.prompt_template, is_filtered=is_filtered))
            with gr.Row():
                with gr.Column(scale=2, min_width=280):
                    picture = _html(_picture_box(0), "picture.js", max_bytes=MAX_BYTES)
                    shown = [(one, preview(one.path, _EXAMPLE_SIDE)) for one in EXAMPLES]
                    examples = _html(render("examples", examples=shown), "examples.js")
                    boxes = {name: _text_box(name, required) for name, required in self.fields.items()}
                    button = gr.Button("Write", variant="primary")
                    options = self._options()
                with gr.Column(scale=3, min_width=280):
                    results = _html(self._results(Visit()), "results.js")

            picture.upload(self.take_upload, visit, [picture, results], **_IN_TURN)
            target = [boxes["target"]] if "target" in boxes else []
            examples.select(self.take_example, visit, [picture, results, *target], **_IN_TURN)
            presses = [button.click, *(box.submit for box in boxes.values())]
            (
                gr.on(presses, None, js="() => window.vispPicture.arrival()", **_EVERY_TIME)
                .then(self.take_press, [visit, *boxes.values(), *options], results, **_IN_TURN)
                .then(self.write, visit, concurrency_limit=1, **_EVERY_TIME)
                .then(self.show, visit, results, **_IN_TURN)
            )
            if self.feedback:
                results.submit(self.prefer, visit, results, **_IN_TURN | {"trigger_mode": "once"})
        return blocks

    def take_upload(self, visit: Visit, event: gr.EventData) -> list[str]:
        path = Path(event.path).resolve() if event.path else None
        if path and path.is_relative_to(self.uploads):  # the browser names it
            return self._take(visit, path, event.choice)
        problem = f"{event.name} was not uploaded. The limit is {MAX_BYTES // 10**6} MB."
        return self._refuse(visit, problem, event.choice)

    def take_example(self, visit: Visit, event: gr.EventData) -> list[str]:
        example = EXAMPLES[event.place]
        return [*self._take(visit, example.path, event.choice), *([example.target] if "target" in self.fields else [])]

    def take_press(self, visit: Visit, *values: Any) -> str:
        fields, (k, *labels) = dict(zip(self.fields, values, strict=False)), values[len(self.fields) :]
        visit.press = Press(visit.picture, fields, int(k), dict(zip(self.processor.controls, labels, strict=True)))
        return self.show(visit)

    def write(self, visit: Visit) -> None:
        """For the last press, so those that it replaced while they waited cost nothing."""
        press = visit.press
        if not (press and press.is_waiting):
            return
        try:
            if press.picture is None:
                raise UserError("Drop in a picture first.")
            press.round = write_round(self.generator, press.picture, press.fields, press.k, press.controls)
        except UserError as error:
            press.problem = str(error)
        except Exception as error:  # or the page would wait for ever
            logger.exception("Writing failed.")
            press.problem = f"Writing failed: {first_line(error)}"

    def show(self, visit: Visit) -> str:
        return self._results(visit, problem=visit.press.problem if visit.press else "")

    def prefer(self, visit: Visit, event: gr.EventData) -> str:
        assert self.feedback
        try:
            if visit.round is None or visit.round.id != event.round:
                raise UserError("Not saved, since those comments have been replaced.")
            if event.place is None:
                visit.round.improve(event.text, self.feedback)
            else:
                visit.round.pick(event.place, self.feedback)
        except UserError as error:
            return self._results(visit, problem=str(error), draft=event.text)
        draft = "" if event.place is None else event.text
        return self._results(visit, saved=f"Saved to {self.feedback.path.name}.", draft=draft)

    def _take(self, visit: Visit, path: Path, choice: int) -> list[str]:
        try:
            shown = preview(path, _PREVIEW_SIDE)
        except UserError as error:
            return self._refuse(visit, f"The {str(error).replace(str(path), path.name).rstrip('.')}.", choice)
        visit.picture, visit.press = path, None
        return [_picture_box(choice, shown), self._results(visit)]

    def _refuse(self, visit: Visit, problem: str, choice: int) -> list[str]:
        visit.picture = visit.press = None
        return [_picture_box(choice, problem=problem), self._results(visit)]

    def _results(self, visit: Visit, problem: str = "", saved: str = "", draft: str = "") -> str:
        return render(
            "results",
            is_writing=bool(visit.press and visit.press.is_waiting),
            round=visit.round,
            fields=list(self.fields),
            parts=list(self.processor.extractors),
            is_ranked=self.generator.ranker is not None,
            collects=self.feedback is not None,
            problem=problem,
            saved=saved,
            draft=draft,
        )

    def _options(self) -> list[Any]:
        """The number of comments, then the model's controls."""
        saved, controls = self.processor.decoding, self.processor.controls
        has_several = bool(self.generator.ranker is not None or self.feedback) and saved.method != "greedy"
        k = saved.k if has_several or saved.method == "beam" else 1
        with gr.Group(visible=has_several or bool(controls)):
            return [
                gr.Slider(1, max(32, k), k, step=1, label="Comments", visible=has_several, buttons=[]),
                *(gr.Radio(_LABELS[name], value=getattr(saved, name), label=name.title()) for name in controls),
            ]


def _picture_box(choice: int, shown: str = "", problem: str = "") -> str:
    """`choice` is the browser's count of the pictures chosen, by which it knows that the last has arrived."""
    return render("picture", choice=choice, preview=shown, problem=problem)


def _text_box(name: str, required: bool) -> Any:
    label = name.replace("_", " ").capitalize() + ("" if required else " (optional)")
    return gr.Textbox("", label=label, placeholder="What the comment is about" if name == "target" else "", max_lines=4)


def _html(content: str, script: str | None = None, **props: Any) -> Any:
    return gr.HTML(content, js_on_load=script and asset(script), apply_default_css=False, **props)
