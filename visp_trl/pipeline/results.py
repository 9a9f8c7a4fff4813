"""The report that ends a run."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.data.leaks.left_out import describe, drawn, undrawn_ids, without_learnt
from visp_trl.data.rows import Row
from visp_trl.evaluation.rewarded import reward_lead, single_samples
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, filter_toxic
from visp_trl.pipeline.export import write_card
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.policies import starting_policy
from visp_trl.pipeline.provenance import learnt_by_saved_policy
from visp_trl.pipeline.records import record_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import COMMENTS, RESULT, STAGE_FOLDERS, is_finished
from visp_trl.pipeline.run_record import files_of_rewards
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.loading import load_policy
from visp_trl.policies.processor import Decoding
from visp_trl.reports.figures import conclusions
from visp_trl.reports.glossary import stage_name
from visp_trl.reports.independence import learnt_by_rewards
from visp_trl.reports.predictions import CompletionCache, Predictions, detector_in, model_subject
from visp_trl.reports.screening import best_shown
from visp_trl.reports.writing import write_report
from visp_trl.sarcasm.dip.report import detector_line, score_detector
from visp_trl.sarcasm.linear_probe import reader_line
from visp_trl.scoring.fingerprints import fingerprint
from visp_trl.scoring.mix import RewardFunction, RewardMix
from visp_trl.scoring.toxicity_filter import FILTER_FOLDER, load_filter, withholds
from visp_trl.settings.reward_options import JUDGE, RewardOptions, deciding
from visp_trl.settings.schema import ReportSettings, Settings
from visp_trl.storage import DamagedFile, digest, file_digest, read_json, write_json

logger = logging.getLogger(__name__)

_EXAMPLES = 5


def report_run(
    settings: Settings, inputs: Inputs, started: float, rewards: Sequence[str | RewardFunction] | None = None
) -> None:
    """`rewards` are the second stage's, where they are not those of the settings."""
    folder, split = Path(str(settings.output_dir)), settings.report_split
    record_policy(folder / "model", "model", settings, inputs, rewards)
    if not len(inputs.posts[split]):
        logger.warning("There is no report: %s", inputs.why_empty.get(split, f"the run has no {split} post."))
        return
    asked = settings.model_dump(include={"report_split", *ReportSettings.model_fields}, exclude={"reward_options"})
    if options := deciding(settings.reward_options).get(JUDGE):
        asked["judge_options"] = digest(options)
    report: dict[str, Any] = {}
    with suppress(DamagedFile):
        report = read_json(folder / "report.json") if (folder / "report.json").exists() else {}
    made_with = _made_with(settings)
    if report.get("settings") != asked or report.get("made_with") != made_with:
        if not (report := _score_run(settings, inputs, rewards or settings.reward, report.get("stages", {}))):
            return
        report |= {"settings": asked, "made_with": made_with}
        report["run"] = {"seconds": round(time.monotonic() - started), "peak_memory_gb": _peak_memory()}
        write_json(folder / "report.json", report)
    write_card(folder / "model", settings, report, inputs)
    print(run_summary(report))


def _score_run(
    settings: Settings, inputs: Inputs, rewards: Sequence[str | RewardFunction], stages: dict[str, Any]
) -> dict[str, Any]:
    """`stages` are those of the last report, since their folders may have been removed."""
    folder, split, precision = Path(str(settings.output_dir)), settings.report_split, settings.mixed_precision

    def load(specs: Sequence[str | RewardFunction], options: RewardOptions) -> RewardMix | None:
        mix = rewards_of_run(specs, folder, precision, options)
        return mix if mix.rewards else None

    reward = load(rewards, settings.reward_options)
    ranker = reward if list(rewards) == inputs.ranker.specs else load(*inputs.ranker)
    learnt = learnt_by_saved_policy(folder / "model") | learnt_by_rewards([ranker])
    held_out, left_out = without_learnt(list(inputs.posts[split]), learnt, split)
    if not held_out:
        logger.warning(
            "There is no report: the model or its reward has learnt every %s post (%s). Score it on other posts with "
            "`visp evaluate`.",
            *(split, describe(left_out)),
        )
        return {}
    rows = drawn(held_out, settings.report_posts, settings.seed)
    logger.info("Scoring %d posts of the %s split.", len(rows), split)
    finished = {name: read_json(folder / name / RESULT) for name in STAGE_FOLDERS if is_finished(folder / name)}
    if "reward" in finished and inputs.labelled is not None:
        finished["reward"]["metrics"] = score_detector(settings, inputs.labelled)

    subject = _subject(settings, inputs, rows, reward, ranker)
    subject.learnt, subject.undrawn = learnt, undrawn_ids(held_out, rows)
    subject.detector = subject.detector or detector_in(reward)
    subject.facts |= {"synthetic": settings.data is None, "stages": stages | finished, "left_out": left_out}
    return write_report(
        subject,
        {**inputs.posts, split: rows},
        split,
        settings,
        folder,
        seed=settings.seed,
        device=launch.state().device,
        precision=precision,
        metrics_file=folder / "metrics.jsonl",
    )


def _subject(
    settings: Settings, inputs: Inputs, rows: list[Row], reward: RewardMix | None, ranker: RewardMix | None
) -> Predictions:
    """The model's best comments, beside one plain sample from before the second stage and one from after."""
    folder, device, precision = Path(str(settings.output_dir)), launch.state().device, settings.mixed_precision
    written, stage = (
        CompletionCache(folder / COMMENTS, _written_key(settings, rows, reward)),
        stage_name(settings.algorithm),
    )

    def sample(policy: Any) -> Any:
        reader = PromptEncoder(policy.to(device).eval(), inputs.processor, precision)
        return single_samples(reader, reward, rows, settings.seed, precision)

    def sample_before() -> Any:
        if settings.sft.skipped or settings.sft_model:
            return sample(starting_policy(settings)[0])
        return sample(load_policy(folder / "sft", precision)) if is_finished(folder / "sft") else None

    before = None if settings.ppo.skipped else written.get("before", sample_before)
    policy = load_policy(folder / "model", precision).to(device)
    after = None if settings.ppo.skipped else written.get("after", lambda: sample(policy))
    decoding = inputs.processor.decoding
    if ranker is None and decoding.method == "sample":  # nothing could choose among several
        decoding = replace(decoding, k=1)
    if after and decoding == Decoding(k=1) and not inputs.processor.controls:
        written.get("model", lambda: [[asdict(Candidate(text))] for text in after[1]])  # these are its comments too
    generator = SarcasmGenerator(policy, inputs.processor, ranker, precision)
    generator.cache_images()
    trained_on = None if settings.ppo.skipped else reward
    subject = model_subject(generator, rows, settings.seed, written, trained_on, k=decoding.k)

    samples = {name: one for name, one in ((f"before {stage}", before), (f"after {stage}", after)) if one}
    subject.systems |= {f"one sample {name}": texts for name, (_, texts, _) in samples.items()}
    subject.facts["algorithm"] = None if settings.ppo.skipped else stage
    subject.facts["single_samples"] = {name: figures for name, (figures, _, _) in samples.items()}
    if before and after and (gain := reward_lead(after[2], before[2], settings.seed)):
        subject.facts["reward"] = subject.facts.get("reward", {}) | {"is_training_reward": True, "gain": gain}
    subject.toxicity_filter = load_filter(folder / "model", device, precision)
    subject.facts["examples"] = [
        ({"target": rows[index]["target"]} if rows[index].get("target") else {"post": rows[index]["id"]})
        | {name: texts[index] for name, (_, texts, _) in samples.items()}
        | {
            f"best of {len(subject.ranked[index])}": best_shown(
                *filter_toxic(subject.toxicity_filter, [subject.ranked[index]])
            )
        }
        for index in range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]
    ]
    return subject


def _written_key(settings: Settings, rows: Sequence[Row], reward: RewardMix | None) -> str:
    """What may change the comments of a run whose folder accepts these settings."""
    names = [one.name for one in reward.rewards] if reward else []
    return digest(_model_and_rewards(settings), names, [row["id"] for row in rows], settings.mixed_precision)


def _made_with(settings: Settings) -> str:
    """What may change a report though its settings stay the same."""
    model = Path(str(settings.output_dir), "model")
    measures = [getattr(settings, f"{name}_model") for name in ("sentence", "incongruity", "toxicity")]
    return digest(
        _model_and_rewards(settings),
        settings.judge and fingerprint(settings.judge, settings.reward_options.get(JUDGE)),
        [fingerprint(name) for name in measures if Path(name).is_dir()],
        withholds(model) and _weights_in(model / FILTER_FOLDER) | {"withholds": True},
    )


def _model_and_rewards(settings: Settings) -> list[Any]:
    model, options = Path(str(settings.output_dir), "model"), settings.reward_options
    weights = {name: hashed for name, hashed in _weights_in(model).items() if not name.startswith(FILTER_FOLDER)}
    return [weights, *(files_of_rewards(specs, options) for specs in (settings.reward, settings.ranker))]


def _weights_in(folder: Path) -> dict[str, Any]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*.safetensors")}


def _peak_memory() -> float | None:
    if sys.platform != "linux":
        return None
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


_PRINTED_EXAMPLES = 3


def run_summary(report: dict[str, Any]) -> str:
    lines = []
    for example in report["examples"][:_PRINTED_EXAMPLES]:
        width = max(map(len, example))
        lines += ["", *(f"{name:>{width}}: {text}" for name, text in example.items())]
    lines.append("")
    if "metrics" in (reward := report["stages"].get("reward", {})):
        lines.append(detector_line(reward["metrics"], report["split"]))
    elif reward:
        lines.append(reader_line(reward))
    if not any(finding["about"] == "reward" for finding in report["verdict"]):
        lines += [
            f"Single samples {name}: training reward {figures['reward']:.3f} ± {figures['reward_standard_error']:.3f}"
            for name, figures in report["single_samples"].items()
            if "reward" in figures
        ]
    return "\n".join([*lines, "", conclusions(report)]).replace("\n\n\n", "\n\n")
