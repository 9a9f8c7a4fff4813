"""`visp evaluate --runs`: compare any finished runs. Those that differ only in their seed are one case."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from visp_trl.data.leaks.left_out import LeftOut, without_learnt
from visp_trl.data.rows import Row
from visp_trl.data.run_rows import starting_rows
from visp_trl.data.task import DEFAULT_TASK, Task, load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.glossary import DETECTOR
from visp_trl.evaluation.provenance import policy_provenance
from visp_trl.evaluation.scorers import detector_in, load_detector
from visp_trl.experiments.baselines import BASELINE_RECORD
from visp_trl.experiments.comparison import Comparison, RunOutput, Yardstick
from visp_trl.experiments.page import FILES, comparison_folder, write_comparison
from visp_trl.experiments.study import SPLIT, STUDY_PREDICTIONS
from visp_trl.pipeline import run_record
from visp_trl.pipeline.run_folder import run_of
from visp_trl.policies.loading import load_processor
from visp_trl.reports.evaluate import Evaluation
from visp_trl.reports.independence import check_judge
from visp_trl.reports.prediction_files import read_systems
from visp_trl.reports.report import REPORT_JSON
from visp_trl.reports.scored_rows import PREDICTIONS, ScoredRows
from visp_trl.scoring.fingerprints import CODE_OF
from visp_trl.scoring.loading import load_specs
from visp_trl.scoring.ranker import load_run_rewards
from visp_trl.scoring.specs import option_names, parse_specs, unique_names
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings.loading import flat_fields, flatten, load_settings
from visp_trl.settings.reward_options import deciding, refuse_unknown_rewards
from visp_trl.settings.schema import Settings
from visp_trl.storage import digest, read_json

logger = logging.getLogger(__name__)

_PART = "runs"
_RECIPE_REWARD = f"{CODE_OF}the reward "


class _Run(NamedTuple):
    path: Path
    """As it was given: the folder, or one of the files of predictions in a study's run."""
    predictions: Path
    seed: int
    split: str
    task: Task
    settings: Settings | None
    """Those of a run of `visp train`, a recipe or a study."""
    model: Path | None

    @property
    def folder(self) -> Path:
        return self.predictions.parent


def compare_runs(
    folders: Sequence[Path],
    evaluation: Evaluation,
    specs: Sequence[str],
    columns: Sequence[str],
    device: torch.device,
    precision: str,
) -> Comparison:
    """Score the predictions of finished runs by one yardstick, and write their tables.

    Args:
        folders: Of `visp train`, a recipe, a study's runs, `visp baselines` or `visp evaluate --model`. The rest are
            compared with the first and its other seeds.
        evaluation: The metrics and the output's folder. With no source, the data is that of the runs.
        specs: Rewards that score every run, beside the runs' own.
        columns: The metrics to show. By default the task's chief ones, and the rewards.
        device: Where the models run.
        precision: Their mixed precision.
    """
    settings, job = evaluation.settings, comparison_folder(evaluation.folder, "comparison")
    runs = [_read_run(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    if len(splits := {run.split for run in runs}) > 1:
        raise UserError(
            f"These runs were scored on different splits: {', '.join(sorted(splits))}. Run their commands again with "
            "one --report_split."
        )
    if (job.path / SPLIT).exists():
        raise UserError(f"{job.path} holds a study, whose table this would replace. Choose another --output_dir.")
    if not evaluation.overwrite and (taken := job.existing_files(FILES)):
        raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
    cases, (source, rows) = _grouped(runs), _table(runs, evaluation)
    rewards, notes = _rewards(runs, specs, evaluation, device, precision)
    models = [run.model for run in runs if run.model]
    used = frozenset(identity for model in models for identity in policy_provenance(model).reward_models)
    check_judge(settings.judge, [rewards], used, settings.reward_options)
    task = next((run for run in runs if run.settings), runs[0]).task
    detector = load_detector(evaluation.detector, device, precision) if evaluation.detector else detector_in(rewards)
    processor = load_processor(models[0]) if models else None
    yardstick = Yardstick(
        settings, task, rewards, processor, detector if DETECTOR in task.terms else None, used, device, precision
    )

    by_path, left_out = _outputs(runs, source, rows, yardstick)
    outputs = {(_PART, name): {run.seed: by_path[run.path] for run in case} for name, case in cases.items()}
    with job.locked():
        comparison = yardstick.compare(outputs, left_out, columns)
        first = _case_of(runs[0])
        comparison.cases = {_PART: {name: _unlike(_case_of(case[0]), first) for name, case in cases.items()}}
        comparison.notes = notes
        write_comparison(comparison, outputs, job)
    return comparison


def _read_run(folder: Path) -> _Run:
    if (folder / SPLIT).exists():
        raise UserError(f"{folder} is a whole study. Give the runs to compare, as in {folder / 'seed-*' / 'ppo'}.")
    run = folder.parent if folder.match(STUDY_PREDICTIONS) else folder
    if (run.resolve().parent.parent / SPLIT).exists() and (recorded := run_record.recorded_settings(run)):
        return _run_of_study(folder, load_settings(None, **recorded))
    if missing := [name for name in (REPORT_JSON, PREDICTIONS) if not (folder / name).is_file()]:
        raise UserError(
            f"{folder} is no finished run: it has no {missing[0]}. Give folders that `visp train`, a recipe, "
            "`visp baselines` or `visp evaluate --model` has finished."
        )
    recorded = run_record.recorded_settings(folder)
    settings = load_settings(None, **recorded) if recorded else None
    report = {"seed": recorded.get("seed")} | read_json(folder / REPORT_JSON)
    task = load_task(report.get("task_name") or (DEFAULT_TASK if report.get("sarcasm", True) else Task.name))
    model = folder / "model" if settings and (folder / "model").exists() else None
    return _Run(folder, folder / PREDICTIONS, report["seed"], report["split"], task, settings, model)


def _run_of_study(path: Path, settings: Settings) -> _Run:
    """A study's run has no report, and a file of predictions for each way in which a case decodes or ranks."""
    files = [path] if path.is_file() else sorted(path.glob(STUDY_PREDICTIONS))
    if not files:
        raise UserError(f"{path} has no predictions: no case ends with it, or its study is not finished. Leave it out.")
    if len(files) > 1:
        raise UserError(f"{path} has several files of predictions. Give one in its place, such as {files[0]}.")
    model, split = files[0].with_name("sft" if settings.ppo.skipped else "ppo"), files[0].name.split("-")[1]
    return _Run(path, files[0], settings.seed, split, load_processor(model).task, settings, model)


def _case_of(run: _Run) -> dict[str, Any]:
    return _identity(run.folder) | {"predictions": run.predictions.name}


def _identity(folder: Path) -> dict[str, Any]:
    """What decided a run's completions, but for its seed."""
    if (folder / BASELINE_RECORD).exists():  # its record has the data as split by the seed
        recorded = read_json(folder / BASELINE_RECORD)["settings"]
        return {name: value for name, value in recorded.items() if name not in ("seed", "data")}
    if not (recorded := run_record.recorded_settings(folder)):
        return {"folder": str(folder)}
    record, values = run_record.read_record(folder), flatten(load_settings(None, **recorded))
    identity = {name: value for name, value in values.items() if name not in {*run_record.FREE, "seed"}}
    identity["reward_options"] = f"(hash {digest(deciding(values['reward_options']))[:8]})"  # they may hold a secret
    if values["sft_model"] and (start := run_of(values["sft_model"])):  # each seed may go on from its own
        identity["sft_model"] = f"{Path(values['sft_model']).name} of a run like {digest(_identity(start))[:8]}"
    code = {name: hashed for name, hashed in record.get("facts", {}).items() if name.startswith(CODE_OF)}
    trainers = {f"the {stage} trainer": own for stage, own in record.get("trainers", {}).items() if any(own.values())}
    return identity | code | trainers | (record.get("recipe") or {})


def _unlike(ours: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """What differs from the first case. What only that has, such as a recipe's loss, is None."""
    names = [*ours, *(name for name in first if name not in flat_fields())]
    return {name: ours.get(name) for name in names if ours.get(name) != first.get(name)}


def _grouped(runs: Sequence[_Run]) -> dict[str, list[_Run]]:
    """The runs of each case, under the name that their folders have but for the seed."""
    groups: dict[str, dict[int, _Run]] = {}
    for run in runs:
        if (twin := groups.setdefault(digest(_case_of(run)), {}).setdefault(run.seed, run)) is not run:
            raise UserError(
                f"{twin.path} and {run.path} have the same settings and the same seed, so one is no check on the "
                "other. Leave one out, or train it with another --seed."
            )
    root = os.path.commonpath([run.path.resolve().parent for run in runs])
    names = []
    for group in groups.values():
        paths = {seed: run.path.resolve().relative_to(root).as_posix() for seed, run in group.items()}
        stems = {
            re.sub(rf"[-_./]?(seed|(?<![a-z])s)?[-_=]?(?<!\d){seed}(?!\d)(?!.*{seed})", "", path)
            for seed, path in paths.items()
        }
        names.append((len(stems) == 1 < len(paths) and stems.pop().strip("/-_")) or next(iter(paths.values())))
    return {name: list(group.values()) for name, group in zip(unique_names(names), groups.values(), strict=True)}


def _table(runs: Sequence[_Run], evaluation: Evaluation) -> tuple[str, list[Row]]:
    """The name and the rows of the table that the runs were scored on."""
    if evaluation.data.source:
        return evaluation.data.source, evaluation.data.read(
            [evaluation.folder / name for name in FILES], any_images=True
        )
    by_data = {run.settings.data: run.settings for run in runs if run.settings}
    if len(by_data) != 1:
        raise UserError("These runs do not name one table. Give the one that they were scored on as --data.")
    (settings,) = by_data.values()
    return settings.data or "the runs' data", starting_rows(settings)


def _rewards(
    runs: Sequence[_Run], specs: Sequence[str], evaluation: Evaluation, device: torch.device, precision: str
) -> tuple[WeightedSum, list[str]]:
    """Load the named rewards and the runs' own, each once, and say which could not be or are one run's model."""
    options = evaluation.settings.reward_options
    named = parse_specs(specs, options)
    refuse_unknown_rewards(options, option_names(named, judge=evaluation.settings.judge))
    seen = {spec.source for spec in named if not spec.trains} | {spec.name for spec in named if spec.plugin}
    loaded, notes, unloaded = list[WeightedReward](), list[str](), list[str]()
    for run in runs:
        recipe = run_record.read_record(run.folder).get("recipe") or {} if run.settings else {}
        functions = {name.partition(", in `")[0] for name in recipe if name.startswith(_RECIPE_REWARD)}
        unloaded += sorted({name.removeprefix(_RECIPE_REWARD) for name in functions} - seen - set(unloaded))
        for spec in parse_specs(run.settings.reward, run.settings.reward_options) if run.settings else ():
            if (key := spec.name if spec.plugin else spec.source) in seen:
                continue
            seen.add(key)
            if spec.plugin or spec.options.get("url"):  # a stored run neither runs code nor calls a server
                unloaded.append(spec.name)
                continue
            loaded += load_run_rewards([spec], run.folder, device, precision).rewards
            notes += [f"The reward {spec.name} is the model that {run.folder.name} trained."] if spec.trains else []
    if unloaded:
        logger.warning("The runs are not scored by %s. To have that, pass it as --reward.", ", ".join(unloaded))
    loaded += load_specs(
        [spec for spec in named if not (spec.trains and spec.source in seen)], device, precision, {}
    ).rewards
    return WeightedSum.named_apart(loaded), notes


def _outputs(
    runs: Sequence[_Run], source: str, rows: list[Row], yardstick: Yardstick
) -> tuple[dict[Path, RunOutput], LeftOut]:
    """Each run's completions for its own held-out rows, without those that any run or reward has learnt."""
    provenance = yardstick.rewards.provenance()
    if yardstick.detector:
        provenance |= yardstick.detector.provenance()
    outputs, by_run, by_reward = {}, set(), set()
    splits = {
        seed: ScoredRows.of(source, rows, runs[0].split, seed, yardstick.task) for seed in {run.seed for run in runs}
    }
    for run in runs:
        scored, systems = read_systems([run.predictions], splits[run.seed])
        (texts,) = systems.values()
        completions = {row["id"]: text for row, text in zip(scored.rows, texts, strict=True)}
        outputs[run.path] = RunOutput(scored, completions, [run.folder / "metrics.jsonl"])
        by_run |= set((scored.without(policy_provenance(run.model)) if run.model else scored).left_out.ids)
        by_reward |= set(without_learnt(scored.rows, provenance, scored.split)[1].ids)
    ids = sorted(by_run | by_reward)
    left_out = LeftOut(posts=len(ids), learnt_by_a_system=len(by_run), learnt_by_a_reward=len(by_reward), ids=ids)
    for folder, output in outputs.items():
        if not (kept := [row for row in output.scored.rows if row["id"] not in by_run and row["id"] not in by_reward]):
            raise UserError(f"No example of {folder} is left to compare the runs on ({left_out.reasons}).")
        scored = replace(output.scored, rows=kept).drawn(yardstick.settings.report_posts, runs[0].seed)
        outputs[folder] = output._replace(scored=scored)
    return outputs, left_out
