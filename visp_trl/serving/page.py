"""The page's layout, and what each of its events does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from visp_trl.data.images import MAX_BYTES
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.serving.examples import EXAMPLES
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.rounds import Round, typed_fields, write_round
from visp_trl.serving.views import asset, preview, render
from visp_trl.settings.schema import Length, Strength

_PREVIEW_SIDE, _EXAMPLE_SIDE = 768, 192
_LABELS = {"length": get_args(Length), "strength": get_args(Strength)}
# One at a time and in order, so that comments which were under way cannot appear beside a newer picture.
_IN_TURN = {"concurrency_id": "page", "concurrency_limit": 1}


@dataclass
class Visit:
    """What one browser tab is showing."""

    picture: Path | None = None
    round: Round | None = None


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
                    picture = _html(render("picture", preview=None, problem=None), "picture.js", max_bytes=MAX_BYTES)
                    shown = [(one, preview(one.path, _EXAMPLE_SIDE)) for one in EXAMPLES]
                    examples = _html(render("examples", examples=shown), "examples.js")
                    boxes = {name: _text_box(name, required) for name, required in self.fields.items()}
                    button = gr.Button("Write", variant="primary")
                    options = self._options()
                with gr.Column(scale=3, min_width=280):
                    results = _html(self._results(Visit()), "results.js")

            quiet = {"trigger_mode": "multiple", "show_progress": "hidden", **_IN_TURN}
            picture.upload(self.take_upload, visit, [picture, results], **quiet)
            target = [boxes["target"]] if "target" in boxes else []
            examples.select(self.take_example, visit, [picture, results, *target], **quiet)
            writes = [button.click, *(box.submit for box in boxes.values())]
            gr.on(writes, self.write, [visit, *boxes.values(), *options], results, **_IN_TURN)
            if self.feedback:
                results.submit(self.prefer, visit, results, show_progress="hidden", **_IN_TURN)
        return blocks

    def take_upload(self, visit: Visit, event: gr.EventData) -> list[str]:
        path = Path(event.path).resolve() if event.path else None
        if path and path.is_relative_to(self.uploads):  # the browser names it
            return self._take(visit, path)
        return self._refuse(visit, f"{event.name} was not uploaded. The limit is {MAX_BYTES // 10**6} MB.")

    def take_example(self, visit: Visit, event: gr.EventData) -> list[str]:
        example = EXAMPLES[event.place]
        return [*self._take(visit, example.path), *([example.target] if "target" in self.fields else [])]

    def write(self, visit: Visit, *values: Any) -> str:
        fields, (k, *labels) = dict(zip(self.fields, values, strict=False)), values[len(self.fields) :]
        visit.round = None
        if visit.picture is None:
            return self._results(visit, problem="Drop in a picture first.")
        try:
            controls = dict(zip(self.processor.controls, labels, strict=True))
            visit.round = write_round(self.generator, visit.picture, fields, int(k), controls)
        except UserError as error:
            return self._results(visit, problem=str(error))
        return self._results(visit)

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

    def _take(self, visit: Visit, path: Path) -> list[str]:
        try:
            shown = preview(path, _PREVIEW_SIDE)
        except UserError as error:
            return self._refuse(visit, f"The {str(error).replace(str(path), path.name).rstrip('.')}.")
        visit.picture, visit.round = path, None
        return [render("picture", preview=shown, problem=None), self._results(visit)]

    def _refuse(self, visit: Visit, problem: str) -> list[str]:
        visit.picture = visit.round = None
        return [render("picture", preview=None, problem=problem), self._results(visit)]

    def _results(self, visit: Visit, problem: str = "", saved: str = "", draft: str = "") -> str:
        return render(
            "results",
            round=visit.round,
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


def _text_box(name: str, required: bool) -> Any:
    label = name.replace("_", " ").capitalize() + ("" if required else " (optional)")
    return gr.Textbox("", label=label, placeholder="What the comment is about" if name == "target" else "", max_lines=4)


def _html(content: str, script: str | None = None, **props: Any) -> Any:
    return gr.HTML(content, js_on_load=script and asset(script), apply_default_css=False, **props)
