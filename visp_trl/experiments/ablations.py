"""Run an ablation: train its cases, write their comments, and compare them."""

from collections.abc import Sequence
from typing import Any

from visp_trl.errors import UserError
from visp_trl.evaluation.left_out import describe, drawn, without_learnt
from visp_trl.evaluation.scorers import Scorers
from visp_trl.experiments.comparison import compare_cases
from visp_trl.experiments.study import Study
from visp_trl.hub.cards import public_settings
from visp_trl.pipeline import processes
from visp_trl.pipeline.evaluate import detector_in
from visp_trl.pipeline.independence import dependent_metrics, learnt_by_rewards
from visp_trl.pipeline.provenance import learnt_by_saved_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import RESULT
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.ablations import Cases
from visp_trl.settings.schema import Settings
from visp_trl.storage import STAMP, read_json, write_json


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

    mix = RewardMix(
        [
            reward
            for name in ("reward", "ranker")
            for reward in rewards_of_run(
                study.shared[name], study.folder, machine.mixed_precision, settings.reward_options
            ).rewards
        ]
    )
    learnt = learnt_by_rewards([mix])
    for model in {model for by_seed in models.values() for model in by_seed.values()}:
        learnt |= learnt_by_saved_policy(model)
    rows, left_out = without_learnt(study.scored_posts, learnt, settings.report_split)
    if not rows:
        raise UserError(f"No {settings.report_split} post is left to compare the cases on ({describe(left_out)}).")
    rows = drawn(rows, settings.report_posts, settings.seed)
    scored = {row["id"] for row in rows}

    def unlearnt(texts: Sequence[str]) -> list[str]:
        return [text for post, text in zip(study.scored_posts, texts, strict=True) if post["id"] in scored]

    comments = {
        part: {
            case: {seed: unlearnt(study.comments(model, changes, seed)) for seed, model in models[part, case].items()}
            for case, changes in own.items()
        }
        for part, own in cases.items()
    }
    training, detector = list(study.posts["train"]), detector_in(mix)
    scorers = Scorers(rows, training, settings, detector, processes.state().device, machine.mixed_precision)
    ranked_by = learnt.reward_models | study.ranker_models
    report: dict[str, Any] = {
        **STAMP,
        "split": settings.report_split,
        "posts": len(rows),
        "left_out": left_out,
        "not_independent": dependent_metrics(settings, ranked_by, detector),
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
