"""What each command does with its flags."""

import json
import math
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Any

from visp_trl.errors import UserError
from visp_trl.settings.ablations import choose_cases
from visp_trl.settings.baselines import BaselineSettings, load_baseline
from visp_trl.settings.loading import column_map, flat_fields, load_settings, validated
from visp_trl.settings.schema import PARTS, InferenceSettings, ReportSettings, Settings
from visp_trl.storage import json_lines, write_json, write_text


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
        {"prediction": candidates[0].text}
        | ({"candidates": [asdict(one) for one in candidates]} if arguments.json else {})
        for candidates in ranked
    ]
    if arguments.data:
        write_text(
            Path(arguments.output), json_lines({"id": row["id"]} | one for row, one in zip(rows, results, strict=True))
        )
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
        results.append(
            {"id": row["id"], "score": total[index] if applies else None} | ({"rewards": own} if len(own) > 1 else {})
        )
    if arguments.output:
        write_text(Path(arguments.output), json_lines(results))
    else:
        print(json_lines(results), end="")


def prepare(arguments: Namespace) -> None:
    from visp_trl.preparation.prepare import Preparation, prepare

    options = {one.name: getattr(arguments, one.name) for one in fields(Preparation) if hasattr(arguments, one.name)}
    lists = {split: path for split in ("train", "validation", "test") if (path := getattr(arguments, f"{split}_ids"))}
    options |= _table_options(arguments) | {"extractors": _extractors(arguments), "id_lists": lists}
    print(prepare(Preparation(**options, image_grouping=not arguments.no_image_grouping)))


def evaluate(arguments: Namespace) -> None:
    settings = validated(ReportSettings, _given(arguments, ReportSettings))
    folder, seed, decoding = arguments.output_dir, arguments.seed, _decoding(arguments)
    outputs = ["report.json", "report.html", *(["predictions.jsonl"] if arguments.model else [])]
    if not arguments.overwrite and (taken := [folder / name for name in outputs if (folder / name).exists()]):
        raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
    posts, split = _scored_posts(arguments)
    _quiet_libraries()
    from visp_trl.evaluation.report import summary
    from visp_trl.pipeline import evaluate as steps

    device, precision = _machine(arguments)
    detector = steps.load_detector(arguments.detector, device, precision) if arguments.detector else None
    if arguments.model:
        generator = _generator(arguments)
        steps.check_judge(settings.judge, [generator.ranker])
        subject = steps.model_subject(generator, posts[split], seed, **decoding)
    else:
        subject = steps.files_subject(arguments.predictions, posts[split])
    subject.detector = detector or subject.detector
    log = Path(arguments.model).absolute().parent / "metrics.jsonl" if arguments.model else None
    report = steps.write_report(
        subject, posts, split, settings, folder, seed=seed, device=device, precision=precision, metrics_file=log
    )
    print(f"{report['posts']} posts ({split}):\n{summary(report)}\nThe full report is {folder / 'report.html'}.")


def train_judge(arguments: Namespace) -> None:
    _quiet_libraries()
    from visp_trl.pipeline.judge import train_judge

    device, precision = _machine(arguments)
    options = {"epochs": arguments.num_train_epochs, "learning_rate": arguments.learning_rate, "seed": arguments.seed}
    test = train_judge(
        arguments.data, arguments.output_dir, arguments.model, device=device, precision=precision, **options
    )["test"]
    print(
        f"The judge's test accuracy is {test['accuracy']:.1%} "
        f"(always the commoner label: {test['majority_accuracy']:.1%}). Use it with --judge {arguments.output_dir}"
    )


def rating_sheet(arguments: Namespace) -> None:
    from visp_trl.evaluation.predictions import read_systems
    from visp_trl.evaluation.rating_sheet import KEY, SHEET, write_sheet

    posts, split = _scored_posts(arguments)
    rows, folder = posts[split], arguments.output_dir
    systems = read_systems(arguments.predictions, rows) | {"references": [row["text"] for row in rows]}
    count = write_sheet(systems, rows, arguments.posts, arguments.seed, folder)
    print(f"Give each rater a copy of {folder / SHEET} ({count} comments), and keep {KEY} from them.")


def import_ratings(arguments: Namespace) -> None:
    from visp_trl.evaluation.ratings import import_ratings, ratings_summary

    report = import_ratings(arguments.folder, arguments.sheets)
    write_json(arguments.folder / "ratings.json", report)
    print(ratings_summary(report))


def baselines(arguments: Namespace) -> None:
    settings = load_baseline(arguments.config, **_given(arguments, BaselineSettings))
    _quiet_libraries()
    from visp_trl.evaluation.report import summary
    from visp_trl.experiments.baselines import run_baseline

    report = run_baseline(settings)
    print(f"{report['posts']} posts ({report['split']}):\n{summary(report)}\nThe report is in {settings.output_dir}.")


def ablations(arguments: Namespace) -> None:
    vars(arguments).setdefault("output_dir", Path("runs", f"{Path(arguments.config).stem}-ablations"))
    settings, cases = _settings(arguments), choose_cases(arguments.cases, arguments.cases_file)
    _quiet_libraries()
    from visp_trl.experiments.ablations import run_ablations
    from visp_trl.experiments.comparison import ablation_summary

    if report := run_ablations(settings, cases, list(dict.fromkeys(arguments.seeds or [settings.seed]))):
        print(f"{ablation_summary(report)}\nIntervals are in {Path(str(settings.output_dir), 'ablations.json')}.")


def adversarial(arguments: Namespace) -> None:
    start = arguments.start
    if not (start / "run.json").is_file():
        raise UserError(f"--start {start} is not a run's folder.")
    arguments.config = start / "config.yaml"
    # A round is too short for the first training's warm-up, and must not be uploaded over its model unasked.
    defaults = {"output_dir": f"{start.resolve()}-adversarial", "dip_warmup_steps": 0.1, "push_to_hub": False}
    settings = _settings(Namespace(**defaults | vars(arguments)))
    _quiet_libraries()
    from visp_trl.experiments.adversarial import run_adversarial

    run_adversarial(settings, start, arguments.rounds, arguments.posts)


def serve(arguments: Namespace) -> None:
    if not find_spec("gradio"):
        raise UserError('The page needs Gradio. In the visp-trl checkout, run: pip install ".[serve]".')
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    generator = _generator(arguments)
    from visp_trl.serving import serve

    serve(generator, arguments.port)
    print(f"Open http://127.0.0.1:{arguments.port} in a browser. Ctrl-C stops the server.", flush=True)
    with suppress(KeyboardInterrupt):
        Event().wait()


def push(arguments: Namespace) -> None:
    from visp_trl.hub.upload import push

    push(Path(arguments.folder), arguments.repo, arguments.hub_private_repo)


def _settings(arguments: Namespace) -> Settings:
    flags = {name: value for name, value in vars(arguments).items() if name in flat_fields()}
    return load_settings(arguments.config, **flags)


def _given(arguments: Namespace, section: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in section.model_fields}


def _scored_posts(arguments: Namespace) -> tuple[dict[str, list[Any]], str]:
    from visp_trl.data.posts import read_posts
    from visp_trl.data.splits import by_split

    rows = read_posts(arguments.data, **_table_options(arguments))
    split = arguments.split or ("test" if arguments.model or "split" in rows[0] else "all")
    posts = {name: list(part) for name, part in by_split(rows, arguments.seed).items()} | {"all": rows}
    if not posts[split]:
        raise UserError(f"{arguments.data} has no {split} post. Choose another --split.")
    return posts, split


def _decoding(arguments: Namespace) -> dict[str, Any]:
    given = _given(arguments, InferenceSettings)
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
