"""Run an ablation: train its cases, write their comments, and compare them."""

from collections.abc import Sequence
from typing import Any

from visp_trl.errors import UserError
from visp_trl.evaluation.scorers import Scorers
from visp_trl.experiments.comparison import compare_cases
from visp_trl.experiments.study import Study
from visp_trl.hub.cards import public_settings
from visp_trl.pipeline import processes
from visp_trl.pipeline.evaluate import detector_in
from visp_trl.pipeline.policies import run_rewards
from visp_trl.pipeline.run_folder import RESULT
from visp_trl.settings.ablations import Cases
from visp_trl.settings.schema import Settings
from visp_trl.storage import FORMAT_VERSION, read_json, write_json


def run_ablations(settings: Settings, cases: Cases, seeds: Sequence[int]) -> dict[str, Any]:
    """Writes and returns `ablations.json`. A second call goes on where the first stopped."""
    if settings.sft_model or settings.push_to_hub:
        raise UserError("Ablations train their own SFT stage, and upload nothing. Drop the flag that says otherwise.")
    machine = processes.start(settings)
    named = {(part, case): changes for part, own in cases.items() for case, changes in own.items()}
    study = Study(settings, list(named.values()), machine.mixed_precision)
    models = {key: {seed: study.train(changes, seed) for seed in seeds} for key, changes in named.items()}
    if not processes.state().is_main_process:
        return {}

    comments = {
        part: {
            case: {seed: study.comments(model, changes, seed) for seed, model in models[part, case].items()}
            for case, changes in own.items()
        }
        for part, own in cases.items()
    }
    rows, training = study.scored_posts, list(study.posts["train"])
    detector = detector_in(run_rewards(machine, study.shared["reward"] + study.shared["ranker"]))
    scorers = Scorers(rows, training, settings, detector, processes.state().device, machine.mixed_precision)
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "split": settings.report_split,
        "posts": len(rows),
        "seeds": list(seeds),
    }
    report |= compare_cases(comments, rows, training, scorers, settings.seed)
    for (part, case), by_seed in models.items():
        report["parts"][part][case]["stages"] = {
            str(seed): read_json(model / RESULT) for seed, model in by_seed.items()
        }
    report |= {"cases": cases, "settings": public_settings(machine)}
    write_json(study.folder / "ablations.json", report)
    return report
