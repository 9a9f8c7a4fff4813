"""Train an ablation's cases and generate their completions, doing once what several cases share."""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import run_extractors
from visp_trl.data.examples import REQUIRED, read_examples
from visp_trl.data.rows import Row
from visp_trl.data.run_rows import read_run_rows
from visp_trl.data.splits import by_split
from visp_trl.data.task import Task, choose_task
from visp_trl.errors import UserError
from visp_trl.generation.completions import Completions, generate_completions, prepare_rows
from visp_trl.generation.selection import Candidate, filter_toxic, rank
from visp_trl.jobs.damage import is_damaged
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.migrations.stopped_runs import is_earlier_study_table
from visp_trl.pipeline.policies import starting_policy, with_kept_filter
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import named_inputs
from visp_trl.pipeline.train import train_policy
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.loading import load_policy, load_processor
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.reports.independence import check_judge
from visp_trl.reports.prediction_files import write_predictions
from visp_trl.reports.predictions import CompletionCache
from visp_trl.sarcasm.dip.stage import train_dip
from visp_trl.scoring.fingerprints import files_of_rewards, fingerprint
from visp_trl.scoring.inference import as_at_inference, usable_ranker
from visp_trl.scoring.loading import load_existing
from visp_trl.scoring.specs import RunSpecs, Spec, option_names, parse_spec, parse_specs
from visp_trl.scoring.toxicity_filter import ToxicityFilter, asked_filter
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.ablations import CHANGE_INFERENCE, CHANGE_RL_STAGE, Changes
from visp_trl.settings.loading import flat_fields, flatten, with_changes
from visp_trl.settings.reward_options import deciding, refuse_unknown_rewards
from visp_trl.settings.schema import PARTS, STAGES, InferenceSettings, LoRASettings, PolicySettings, Settings
from visp_trl.storage import digest, file_digest, json_lines, write_text
from visp_trl.trainers.aux_losses import load_losses
from visp_trl.trainers.checkpoints import checkpoints_in, discard

logger = logging.getLogger(__name__)

_REWARDS = ("reward", "ranker")
# What builds a policy; and with it, what decides the trained weights.
_POLICY_SETTINGS = set(PolicySettings.model_fields) - {*CHANGE_RL_STAGE, "ranker", "prompt_parts"}
_TRAINING_SETTINGS = {
    *_POLICY_SETTINGS - {"withhold_toxic"},
    *CHANGE_RL_STAGE - {"reward", "aux_loss"},
    *LoRASettings.model_fields,
    *(name for name in flat_fields() if name.startswith("sft_")),
    "prompt_parts",
} - {f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "save_steps", "save_total_limit")}
_LONGEST_LABEL = 120

_Sums = dict[tuple[str, ...], list[Spec]]
"""Each distinct `--reward` or `--ranker` of the cases, parsed."""


def study_folder(path: Path) -> JobFolder:
    """Return a study's folder as a job's. Each run in it is a job too, and compares its own settings."""
    return JobFolder(path, "study", "ablations.json", end_mark="ablations.json")


class Study:
    """The runs of an ablation. Every case and seed gets the same split of the rows, and the same detector.

    Making one checks the cases, writes the split and trains the detector.

    Args:
        settings: What the cases have in common.
        cases: Each case's changes to those settings.
        machine: The settings as `launch.start` resolved them, for generating, ranking and scoring.
    """

    def __init__(self, settings: Settings, cases: Sequence[Changes], machine: Settings) -> None:
        self.base, self.folder = flatten(settings), settings.folder.absolute()
        self.machine, self.precision = machine, machine.mixed_precision
        self.trained: set[Path] = set()
        self.ranker_models: frozenset[str] = frozenset()
        self.ranked: dict[tuple[Path, tuple[str, ...]], list[list[Candidate]]] = {}
        self.toxicity_filter = _kept_filter(settings)
        case_settings = [with_changes(self.base, **changes) for changes in cases]
        texts = {tuple(specs) for case in (settings, *case_settings) for specs in (case.reward, case.ranker)}
        sums = {specs: parse_specs(specs, settings.reward_options) for specs in sorted(texts)}
        rows = read_run_rows(settings, REQUIRED)
        _check_cases(settings, case_settings, sums, rows)

        table, task = self.folder / "split.jsonl", choose_task(settings.task, settings.prompt_template)
        if launch.state().is_main_process:
            inputs = [path for case in (settings, *case_settings) for path in named_inputs(flatten(case))]
            check_study_outputs(self.folder, inputs + [row["image"] for row in rows])
            parts = [part for part in PARTS if any(part in case.prompt_parts for case in case_settings)]
            _write_split(settings, task, rows, parts, table)
        launch.state().wait_for_everyone()
        self.splits = by_split(fill_context(read_examples(table), {}, task=task), settings.seed)
        self.split, self.scored_rows = settings.report_split, list(self.splits[settings.report_split])
        self.detector = self.folder / "detector" / "reward"
        if any(spec.trains_detector for specs in sums.values() for spec in specs):
            self.detector = train_dip(settings.model_copy(update={"output_dir": str(self.folder / "detector")}))
        self.shared: dict[str, Any] = {"data": str(table), "columns": [], "reward_data": None, "reward_images": None}
        self.shared |= self._with_detector({name: self.base[name] for name in _REWARDS})

    def train(self, changes: Changes, seed: int) -> Path:
        """Train the case's stages that are not trained yet, and return the folder of its policy."""
        sft, ppo = self._stages(changes)
        if sft is not None:
            self._train("sft", sft, seed, ppo_max_steps=0)
        if ppo is not None:
            start = {} if sft is None else {"sft_model": str(self._run_folder("sft", sft, seed) / "sft")}
            self._train("ppo", ppo, seed, **start)
        return self.policy_folder(changes, seed)

    def policy_folder(self, changes: Changes, seed: int) -> Path:
        """The folder of the case's policy, whether or not it is trained."""
        sft, ppo = self._stages(changes)
        stage, stage_changes = ("sft", sft or {}) if ppo is None else ("ppo", ppo)
        return self._run_folder(stage, stage_changes, seed) / stage

    def trained_with(self, changes: Changes) -> str:
        """A hash of what decides the case's policy, beside its seed."""
        settings = self._settings(changes)
        decisive = {name: value for name, value in flatten(settings).items() if name in _TRAINING_SETTINGS}
        specs = parse_specs(settings.reward + settings.aux_loss, settings.reward_options)
        mix = [(spec.name, spec.weight) for spec in specs]
        options = [spec.options for spec in parse_specs(settings.reward, deciding(settings.reward_options))]
        files = list(files_of_rewards(specs).values())
        return digest(decisive, mix, options, files, file_digest(self.shared["data"]))

    def completions(self, model: Path, changes: Changes, seed: int) -> list[str]:
        """The best completion for each scored row. Cases that differ only in the ranker rank the same candidates."""
        settings, new = self._settings(changes, mixed_precision=self.precision), self._differences(changes)
        decoding = {name: new[name] for name in InferenceSettings.model_fields if name in new and name != "k"}
        decoding_label = _label(f"{self.split}-k{settings.k}", decoding)
        ranking_label = _label(decoding_label, {name: new[name] for name in new if name == "ranker"})
        candidates = model.parent / f"candidates-{decoding_label}.json"
        # Kept in memory alone, since a ranker's code may change between runs.
        key = (candidates, tuple(settings.ranker))
        if key not in self.ranked:
            self.ranked[key] = self._rank(model, settings, seed, candidates)
        shown = filter_toxic(self.toxicity_filter, self.ranked[key])
        write_predictions(model.parent / f"predictions-{ranking_label}.jsonl", self.scored_rows, shown)
        return [group[0].text for group in self.ranked[key]]

    def _rank(self, model: Path, settings: Settings, seed: int, candidates: Path) -> list[list[Candidate]]:
        processor, decoding, device = load_processor(model), Decoding.of(settings), launch.state().device
        rows = prepare_rows(self.scored_rows, processor, decoding, device)
        ranker = self._ranker(settings, processor, rows) if decoding.k > 1 and decoding.method != "greedy" else None
        if ranker is None and decoding.method == "sample":  # nothing could choose among several
            decoding = replace(decoding, k=1)

        def generate() -> dict[str, Any]:
            encoder = PromptEncoder(load_policy(model, self.precision).to(device).eval(), processor, self.precision)
            return generate_completions(encoder, rows, decoding, seed, self.precision)._asdict()

        if candidates.exists() and is_damaged(candidates):
            logger.warning("%s is damaged, so its comments are written again.", candidates)
        prompts = [processor.prompt(row) for row in rows]
        key = digest(fingerprint(str(model)), asdict(decoding), prompts, file_digest(self.shared["data"]))
        completions = Completions(**CompletionCache(candidates, key).get("comments", generate))
        return rank(ranker, as_at_inference(rows, processor), prompts, completions)

    def _ranker(self, settings: Settings, processor: PolicyProcessor, rows: Sequence[Row]) -> WeightedSum | None:
        """Load the case's ranker. Its training rewards do not rank, or equal weights would get unequal scores."""
        specs = settings.ranker or self.shared["reward"]
        ranker = usable_ranker(rewards_of_run(specs, self.machine), processor, rows, is_named=bool(settings.ranker))
        self.ranker_models |= ranker.provenance().reward_models
        return ranker if ranker.rewards else None

    def _stages(self, changes: Changes) -> tuple[Changes | None, Changes | None]:
        """The changes that SFT and the RL stage each depend on, or None for a stage that is skipped."""
        settings = self._settings(changes)
        trained = {name: value for name, value in self._differences(changes).items() if name not in CHANGE_INFERENCE}
        before_rl = {name: value for name, value in trained.items() if name not in CHANGE_RL_STAGE}
        if settings.ppo.skipped and "strength" in settings.controls and "reward" in trained:
            before_rl["reward"] = trained["reward"]  # it labels SFT's examples
        return None if settings.sft.skipped else before_rl, None if settings.ppo.skipped else trained

    def _differences(self, changes: Changes) -> Changes:
        return {name: value for name, value in changes.items() if value != self.base.get(name)}

    def _with_detector(self, changes: Changes) -> Changes:
        """Point the rewards that would train a detector at the study's shared one."""
        return changes | {
            name: [parse_spec(spec).with_trained(self.detector) for spec in changes[name]]
            for name in _REWARDS
            if name in changes
        }

    def _settings(self, changes: Changes, **more: object) -> Settings:
        settings = with_changes(self.base, **self.shared | self._with_detector(changes) | more)
        names = option_names(*RunSpecs.of(settings), judge=settings.judge)
        settings.reward_options = {name: options for name, options in settings.reward_options.items() if name in names}
        return settings

    def _run_folder(self, stage: str, changes: Changes, seed: int) -> Path:
        return self.folder / f"seed-{seed}" / _label(stage, changes)

    def _train(self, stage: str, changes: Changes, seed: int, **more: object) -> None:
        run = self._run_folder(stage, changes, seed)
        if run not in self.trained:
            logger.info("Seed %d: %s", seed, run.name)
            train_policy(self._settings(changes, **more, seed=seed, output_dir=run))
            self.trained.add(run)
            # Dozens of finished stages would otherwise keep their weights twice.
            if launch.state().is_main_process and not self.base["keep_optimizer_state"]:
                for checkpoint in checkpoints_in(run / stage):
                    discard(checkpoint)


def _kept_filter(settings: Settings) -> ToxicityFilter | None:
    """The toxicity filter that is asked for, or else that of the study's earlier runs or of its starting model."""
    for folder in (*sorted(settings.folder.glob("seed-*/*/")), settings.folder):
        if (kept := with_kept_filter(settings.model_copy(update={"output_dir": str(folder)}))).withhold_toxic:
            return asked_filter(kept)
    return None


def _label(start: str, changes: Changes) -> str:
    """A file name of its own for each set of changes."""
    values = {name: "+".join(value) or "none" if isinstance(value, list) else value for name, value in changes.items()}
    label = ",".join([start, *(f"{name}-{value}" for name, value in sorted(values.items()))])
    safe = re.sub(r"[^\w,.+=-]", "_", label, flags=re.ASCII)[:_LONGEST_LABEL]
    return label if safe == label else f"{safe}-{digest(label)[:8]}"


def _check_cases(settings: Settings, cases: Sequence[Settings], sums: _Sums, rows: Sequence[Row]) -> None:
    """Check every case now, so that a wrong name in the last does not wait for the others to train."""
    options = settings.reward_options
    refuse_unknown_rewards(options, option_names(*sums.values(), judge=settings.judge))
    if late := [spec.name for specs in sums.values() for spec in specs if spec.trains == "after_sft"]:
        advice = "Train the preset once, then give its reward/ as --reward."
        raise UserError(f"The cases must share one `{late[0]}`. {advice}")
    mixes = {texts: load_existing(specs, torch.device("cpu")) for texts, specs in sums.items()}
    check_judge(settings.judge, list(mixes.values()), options=options)
    by_build = {
        digest(case.model_dump(include=_POLICY_SETTINGS), case.ranker and [case.ranker, case.prompt_parts]): case
        for case in cases
    }
    for case in by_build.values():
        usable_ranker(mixes[tuple(case.ranker)], starting_policy(case)[1], rows, is_named=True)
    for case in cases:
        load_losses(case.aux_loss, case.algorithm)
        Decoding.of(case).check_controls(case.controls)
        if case.sft.skipped and case.ppo.skipped:
            raise UserError("A case skips both SFT and PPO, so there is nothing to train.")


def check_study_outputs(folder: Path, inputs: Sequence[str | Path | None]) -> None:
    """Refuse to replace an input with a file of the study. Each run checks its own folder, for its own inputs."""
    files = [folder / "split.jsonl", folder / "ablations.json"]
    files += [path for kind in ("predictions", "candidates") for path in folder.glob(f"seed-*/*/{kind}-*")]
    check_outputs(files, inputs=inputs)


def _write_split(settings: Settings, task: Task, rows: list[Row], parts: Sequence[str], table: Path) -> None:
    splits = by_split(rows, settings.seed)
    if not len(splits[settings.report_split]):
        raise UserError(f"{settings.data} has no {settings.report_split} post to compare the cases on.")
    if not table.exists():
        study_folder(table.parent).refuse_other_files()
    device, shared = launch.state().device, run_extractors(settings, settings.prompt_parts, rows)
    # Every case's parts are extracted before any training. They stay in the cache and out of the table, which would
    # otherwise change when a case is added.
    fill_context(splits.rows, run_extractors(settings, parts, rows), device, task=None)
    text = json_lines(fill_context(splits.rows, shared, device, task=task))
    existing = table.read_text(encoding="utf-8", errors="replace") if table.exists() else None
    if existing != text and not (existing and is_earlier_study_table(table, existing, settings, shared, device)):
        write_text(table, text)
