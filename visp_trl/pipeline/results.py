"""What a run leaves when training ends: `model/`, its card, and the report."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from visp_trl.data.rows import Row
from visp_trl.evaluation.detector import detector_metrics
from visp_trl.evaluation.report import summary
from visp_trl.evaluation.samples import single_sample_metrics
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.hub.cards import detector_card, policy_card
from visp_trl.models.collation import PromptCollator
from visp_trl.models.dip import DIPConfig
from visp_trl.models.lora import load_adapted, save_policy
from visp_trl.models.policy import VispConfig, VispModel
from visp_trl.pipeline import processes
from visp_trl.pipeline.evaluate import detector_in, load_detector, model_subject, write_report
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.policies import run_rewards, starting_policy
from visp_trl.pipeline.run_folder import RESULT, STAGE_FOLDERS, is_finished
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.ranker import save_ranker, saved_rewards
from visp_trl.settings.schema import ReportSettings, Settings
from visp_trl.storage import FORMAT_VERSION, atomic, read_json, write_json, write_text
from visp_trl.trainers.checkpoints import flush

logger = logging.getLogger(__name__)

_EXAMPLES = 5


def export_model(settings: Settings, inputs: Inputs) -> None:
    folder = Path(str(settings.output_dir))
    if (folder / "model").exists():
        return
    last = folder / ("sft" if settings.ppo.skipped else "ppo")
    with atomic(folder / "model") as scratch:
        if settings.lora_export == "adapter":
            model = load_adapted(last)
        else:
            model = VispModel.from_pretrained(last)
            model.remove_value_head()
        save_policy(model, scratch)
        inputs.processor.save_pretrained(scratch)
        save_ranker(load_rewards(settings.ranker or settings.reward, dip=folder / "reward"), scratch)
        _write_card(scratch, settings, None)
        flush(scratch)


def report_run(settings: Settings, inputs: Inputs, started: float) -> None:
    folder, split = Path(str(settings.output_dir)), settings.report_split
    rows: list[Row] = list(inputs.posts[split])
    if not rows:
        return
    asked = settings.model_dump(include={"report_split", *ReportSettings.model_fields})
    report = read_json(folder / "report.json") if (folder / "report.json").exists() else {}
    if report.get("settings") != asked:
        logger.info("Scoring the %s split.", split)
        report = _score_run(settings, inputs, rows) | {"settings": asked}
        report["run"] = {"seconds": round(time.monotonic() - started), "peak_memory_gb": _peak_memory()}
        write_json(folder / "report.json", report)
    _write_card(folder / "model", settings, report)
    _show(report)


def report_detector(settings: Settings, labelled: Any) -> None:
    folder = Path(str(settings.output_dir))
    figures = _detector_figures(settings, labelled)
    report = {"format_version": FORMAT_VERSION, "split": settings.report_split, "metrics": figures}
    write_json(folder / "report.json", report)
    print(_detector_line(figures, settings.report_split))


def _detector_figures(settings: Settings, labelled: Any) -> dict[str, float]:
    folder, rows = Path(str(settings.output_dir), "reward"), list(labelled[settings.report_split])
    detector = load_detector(str(folder), processes.state().device, settings.mixed_precision)
    figures = detector_metrics(detector.score, rows, settings.seed) if rows else {}
    write_text(folder / "README.md", detector_card(DIPConfig.from_pretrained(folder), settings, figures))
    return figures


def _score_run(settings: Settings, inputs: Inputs, rows: list[Row]) -> dict[str, Any]:
    folder, device, precision = Path(str(settings.output_dir)), processes.state().device, settings.mixed_precision
    reward = run_rewards(settings, settings.reward)
    stages = {name: read_json(folder / name / RESULT) for name in STAGE_FOLDERS if is_finished(folder / name)}
    if "reward" in stages:
        stages["reward"]["metrics"] = _detector_figures(settings, inputs.labelled)

    samples, single = {}, {}
    for name, stage in (("before PPO", "sft"), ("after PPO", "ppo")) if "ppo" in stages else ():
        policy = VispModel.from_pretrained(folder / stage) if stage in stages else starting_policy(settings)[0]
        collator = PromptCollator(policy.to(device).eval(), inputs.processor, precision)
        single[name], samples[name] = single_sample_metrics(collator, reward, rows, settings.seed, precision)

    ranker = run_rewards(settings, settings.ranker) if settings.ranker else reward
    generator = SarcasmGenerator(
        VispModel.from_pretrained(folder / "model").to(device), inputs.processor, ranker, precision
    )
    generator.cache_images()
    subject = model_subject(generator, rows, settings.seed)
    subject.detector = subject.detector or detector_in(reward)
    subject.systems |= {f"one sample {name}": texts for name, texts in samples.items()}
    shown = range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]
    subject.facts |= {
        "synthetic": settings.data is None,
        "stages": stages,
        "single_samples": single,
        "examples": [
            {"target": rows[index]["target"]}
            | {name: texts[index] for name, texts in samples.items()}
            | {f"best of {len(subject.ranked[index])}": subject.systems["model"][index]}
            for index in shown
        ],
    }
    return write_report(
        subject,
        inputs.posts,
        settings.report_split,
        settings,
        folder,
        seed=settings.seed,
        device=device,
        precision=precision,
        metrics_file=folder / "metrics.jsonl",
    )


def _write_card(folder: Path, settings: Settings, report: dict[str, Any] | None) -> None:
    write_text(
        folder / "README.md", policy_card(VispConfig.from_pretrained(folder), settings, saved_rewards(folder), report)
    )


def _peak_memory() -> float | None:
    if sys.platform != "linux":
        return None
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


def _detector_line(figures: dict[str, float], split: str) -> str:
    if not figures:
        return f"DIP's data has no {split} split to score."
    line = f"DIP on {figures['posts']} {split} posts: accuracy {figures['accuracy']:.1%}, F1 {figures['f1']:.1%}"
    line += f" (always the commoner label: {figures['majority_accuracy']:.1%})."
    if "same_image_ranking" in figures:
        line += (
            f" It ranks the real comment above a plain one on the same image in {figures['same_image_ranking']:.1%}."
        )
    if figures["borrowed_images"]:
        line += f" {figures['borrowed_images']} of the posts borrow an image, so for those this is a text-side figure."
    return line


def _show(report: dict[str, Any]) -> None:
    for example in report["examples"]:
        print("\n" + "\n".join(f"{name:>12}: {text}" for name, text in example.items()))
    print()
    if "reward" in report["stages"]:
        print(_detector_line(report["stages"]["reward"]["metrics"], report["split"]))
    for name, figures in report["single_samples"].items():
        print(
            f"Single samples {name}: reward {figures['reward']:.3f} ± {figures['reward_standard_error']:.3f}, "
            f"distinct-2 {figures['distinct_2']:.2f}"
        )
    print(
        f"\n{report['posts']} {'synthetic ' if report['synthetic'] else ''}{report['split']} posts:\n{summary(report)}"
    )
