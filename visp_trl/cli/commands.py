"""What each command does with its flags."""

import json
import math
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.settings.loading import column_map, flat_fields, load_settings, validated
from visp_trl.settings.schema import PARTS, InferenceSettings, Settings
from visp_trl.storage import json_lines, write_text


def train(arguments: Namespace) -> None:
    settings = _settings(arguments)
    _quiet_libraries()
    from visp_trl.pipeline.train import train

    train(settings)


def train_dip(arguments: Namespace) -> None:
    settings = _settings(arguments)
    _quiet_libraries()
    from visp_trl.pipeline.train import train_dip

    train_dip(settings)


def generate(arguments: Namespace) -> None:
    from visp_trl.data.images import load_image
    from visp_trl.data.posts import read_posts

    options = _decoding(arguments)
    if arguments.image:
        if not arguments.target or arguments.output:
            raise UserError("--image goes with --target, such as --target 'the weather', and prints its comment.")
        load_image(arguments.image)
        rows = [{name: getattr(arguments, name) for name in ("image", "target", *PARTS)}]
    else:
        if not arguments.output or arguments.target:
            raise UserError("--data goes with --output, the file for the comments. The targets come from the table.")
        _check_output(arguments)
        rows = read_posts(arguments.data, ("image", "target"), **_table_options(arguments))
        rows = [row for row in rows if arguments.split in (None, row.get("split"))]
        if not rows:
            raise UserError(f"{arguments.data} has no row whose `split` is {arguments.split}.")

    ranked = _generator(arguments).batch(rows, seed=arguments.seed, **options)
    results = [
        {"prediction": candidates[0].text} | ({"candidates": [asdict(one) for one in candidates]} if arguments.json else {})
        for candidates in ranked
    ]
    if arguments.data:
        write_text(Path(arguments.output), json_lines({"id": row["id"]} | one for row, one in zip(rows, results, strict=True)))
    else:
        print(json.dumps(results[0], ensure_ascii=False, indent=2) if arguments.json else results[0]["prediction"])


def score(arguments: Namespace) -> None:
    from visp_trl.data.posts import read_posts

    _check_output(arguments)
    rows = read_posts(arguments.data, ("text",), **_table_options(arguments))
    _quiet_libraries()
    from visp_trl.scoring.tables import score_rows

    total, parts = score_rows(rows, arguments.reward, arguments.model, *_machine(arguments))
    results: list[dict[str, Any]] = []
    for index, row in enumerate(rows):
        own = {name: None if math.isnan(scores[index]) else scores[index] for name, scores in parts.items()}
        applies = any(value is not None for value in own.values())
        results.append({"id": row["id"], "score": total[index] if applies else None} | ({"rewards": own} if len(own) > 1 else {}))
    if arguments.output:
        write_text(Path(arguments.output), json_lines(results))
    else:
        print(json_lines(results), end="")


def push(arguments: Namespace) -> None:
    from visp_trl.hub.upload import push

    push(Path(arguments.folder), arguments.repo, arguments.hub_private_repo)


def _settings(arguments: Namespace) -> Settings:
    flags = {name: value for name, value in vars(arguments).items() if name in flat_fields()}
    return load_settings(arguments.config, **flags)


def _decoding(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if name in InferenceSettings.model_fields}
    return validated(InferenceSettings, given).model_dump(include=set(given))


def _table_options(arguments: Namespace) -> dict[str, Any]:
    return {"columns": column_map(arguments.columns), "skip_bad_rows": arguments.skip_bad_rows}


def _extractors(arguments: Namespace) -> dict[str, str]:
    return {part: spec for part in PARTS if (spec := getattr(arguments, f"{part}_extractor"))}


def _machine(arguments: Namespace) -> tuple[Any, str]:
    import torch

    from visp_trl.runtime import default_device, resolve_precision, tune_allocator

    tune_allocator()
    device = torch.device("cpu") if arguments.use_cpu else default_device()
    return device, resolve_precision(arguments.mixed_precision, device)


def _generator(arguments: Namespace) -> Any:
    _quiet_libraries()
    from visp_trl.generation.generator import SarcasmGenerator

    device, precision = _machine(arguments)
    return SarcasmGenerator.from_pretrained(
        arguments.model, reward=arguments.reward, extractors=_extractors(arguments), device=device, precision=precision
    )


def _check_output(arguments: Namespace) -> None:
    if not arguments.output:
        return
    output = Path(arguments.output)
    if output.is_dir() or output.resolve() == Path(arguments.data).resolve():
        raise UserError(f"--output {output} is a folder or the data itself. Name a new file.")
    if output.exists() and not arguments.overwrite:
        raise UserError(f"{output} exists. Name a new file, or pass --overwrite.")


def _quiet_libraries() -> None:
    """Hide the bars that Transformers draws for each load and save, and keep those of downloads."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    shows_downloads = not are_progress_bars_disabled()
    disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
