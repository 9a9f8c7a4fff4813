"""A page on loopback: a picture and a target in, ranked comments out."""

import html
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from visp_trl.context.extraction import fill_context
from visp_trl.data.images import load_image
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.settings.schema import Length, Strength

MAX_UPLOAD_MB = 50
_PREVIEW = (768, 768)


def serve(generator: SarcasmGenerator, port: int) -> None:
    try:
        build_page(generator).launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            ssr_mode=False,
            quiet=True,
            footer_links=[],
            max_file_size=f"{MAX_UPLOAD_MB}mb",
            theme=gr.themes.Base(font=["sans-serif"], font_mono=["monospace"]),  # the default fetches web fonts
            prevent_thread_lock=True,
        )
    except OSError:
        raise UserError(f"Cannot listen on port {port}. Choose another --port.") from None


def build_page(generator: SarcasmGenerator) -> Any:
    processor, rewards = generator.processor, [one.name for one in generator.ranker.rewards] if generator.ranker else []
    headers = ["comment", *(["total"] if rewards else []), *rewards]

    def show(upload: str | None) -> Any:
        if upload is None:
            return None
        picture = _picture(upload).copy()
        picture.thumbnail(_PREVIEW)
        return picture

    def write(upload: str | None, target: str, k: float, length: str, strength: str) -> tuple[list[list[str]], str]:
        if upload is None:
            raise _refusal("Drop in a picture first.")
        _picture(upload)
        try:
            (post,) = fill_context([{"image": upload, "target": target}], processor.extractors)
            (candidates,) = generator.batch([post], k=int(k), length=length, strength=strength)
        except UserError as error:
            raise _refusal(str(error)) from None
        table = [
            [one.text, *(_number(score) for score in (one.score, *one.rewards.values()) if rewards)]
            for one in candidates
        ]
        return table, "\n".join(f"{part}: {_read(post[part])}" for part in processor.extractors)

    with gr.Blocks(title="visp-trl", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.Markdown("# Sarcastic comments\nA model writes these, and nothing filters them. They can be offensive.")
        with gr.Row():
            with gr.Column(scale=1):
                upload = gr.File(label="Picture", height=120)
                preview = gr.Image(show_label=False, interactive=False, buttons=[], height=260)
                target = gr.Textbox(label="Target", placeholder="the weather")
                saved = processor.decoding
                k = gr.Slider(
                    1, max(32, saved.k), saved.k if rewards else 1, step=1, label="Comments", visible=bool(rewards)
                )
                controls = [
                    gr.Radio(
                        get_args(kind),
                        value=getattr(saved, name),
                        label=name.title(),
                        visible=name in processor.controls,
                    )
                    for name, kind in (("length", Length), ("strength", Strength))
                ]
                button = gr.Button("Write", variant="primary")
            with gr.Column(scale=2):
                read = gr.Textbox(
                    label="Read from the picture", interactive=False, max_lines=6, visible=bool(processor.extractors)
                )
                widths = [f"{100 - 14 * min(len(headers) - 1, 4)}%", *["14%"] * (len(headers) - 1)]
                ranked = gr.Dataframe(
                    headers=headers,
                    datatype="str",
                    label="Comments, best first",
                    interactive=False,
                    wrap=True,
                    column_widths=widths,
                )
        upload.change(show, upload, preview)
        gr.on([button.click, target.submit], write, [upload, target, k, *controls], [ranked, read])
    return page


def _picture(upload: str) -> Any:
    try:
        return load_image(upload)
    except UserError as error:
        raise _refusal(str(error).replace(upload, Path(upload).name)) from None


def _refusal(message: str) -> Exception:
    return gr.Error(html.escape(message), print_exception=False)  # Gradio shows it as HTML


def _number(score: float | None) -> str:
    return "" if score is None else f"{score:.3f}"


def _read(value: str | list[str]) -> str:
    return (value if isinstance(value, str) else ", ".join(value)) or "(nothing found)"
