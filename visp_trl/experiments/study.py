"""Train a study's cases and generate their completions, doing once what several cases share."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import run_extractors
from visp_trl.data.rows import images_of
from visp_trl.data.run_rows import read_run_rows
from visp_trl.data.splits import by_split
from visp_trl.errors import UserError
from visp_trl.experiments.comparison import Key
from visp_trl.experiments.page import FILES, comparison_folder
from visp_trl.experiments.plan import POLICY_SETTINGS, Plan, StageRun, label
from visp_trl.generation.completions import Completions, generate_completions, prepare_rows
from visp_trl.generation.selection import Candidate, filter_toxic, rank
from visp_trl.jobs.damage import is_damaged
from visp_trl.jobs.outputs import check_outputs
from visp_trl.migrations.stopped_runs import is_earlier_study_table
from visp_trl.pipeline.policies import with_kept_filter
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import has_work, named_inputs
from visp_trl.pipeline.train import train_policy
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.loading import load_policy, load_processor
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.reports.prediction_files import write_predictions
from visp_trl.reports.predictions import CompletionCache
from visp_trl.sarcasm.dip.stage import train_dip
from visp_trl.scoring.fingerprints import files_of_rewards, fingerprint
from visp_trl.scoring.inference import as_at_inference, usable_ranker
from visp_trl.scoring.specs import parse_spec, parse_specs
from visp_trl.scoring.toxicity_filter import ToxicityFilter, asked_filter
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings.ablations import CHANGE_RL_STAGE, Changes
from visp_trl.settings.loading import flat_fields, flatten
from visp_trl.settings.reward_options import deciding
from visp_trl.settings.schema import PARTS, STAGES, InferenceSettings, LoRASettings, Settings
from visp_trl.storage import digest, file_digest, json_lines, write_text
from visp_trl.trainers.checkpoints import checkpoints_in, discard

logger = logging.getLogger(__name__)

SPLIT = "split.jsonl"
"""In a study's folder: the rows that all its runs read."""
STUDY_PREDICTIONS = "predictions-*.jsonl"

_REWARDS = ("reward", "ranker")
# What decides the trained weights.
_TRAINING_SETTINGS = {
    *POLICY_SETTINGS - {"withhold_toxic"},
    *CHANGE_RL_STAGE - {"reward", "aux_loss"},
    *LoRASettings.model_fields,
    *(name for name in flat_fields() if name.startswith("sft_")),
    "prompt_parts",
} - {f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "save_steps", "save_total_limit")}


class Study:
    """Carries out a plan. Every case and seed gets the same split of the rows, and the same detector.

    Making one writes the split and trains the detector.

    Args:
        plan: The checked cases.
        machine: The settings as `launch.start` resolved them, for generating, ranking and scoring.
    """

    def __init__(self, plan: Plan, machine: Settings) -> None:
        self.plan, self.machine, self.precision = plan, machine, machine.mixed_precision
        settings, table = plan.settings, plan.folder / SPLIT
        self.trained: set[Path] = set()
        self.ranker_models: frozenset[str] = frozenset()
        self.ranked: dict[tuple[Path, tuple[str, ...]], list[list[Candidate]]] = {}
        self.toxicity_filter = _kept_filter(settings)
        if launch.state().is_main_process:
            _write_split(plan, table)
        launch.state().wait_for_everyone()
        self.shared: dict[str, Any] = {"data": str(table), "columns": [], "reward_data": None, "reward_images": None}
        rows = read_run_rows(settings.model_copy(update=self.shared))
        self.splits = by_split(fill_context(rows, {}, task=plan.task), settings.seed)
        self.split, self.scored_rows = settings.report_split, list(self.splits[settings.report_split])
        self.detector = plan.folder / "detector" / "reward"
        if plan.trains_detector:
            self.detector = train_dip(settings.model_copy(update={"output_dir": str(plan.folder / "detector")}))
        self.shared |= self._with_detector({name: plan.base[name] for name in _REWARDS})

    def train(self, changes: Changes, seed: int, **more: object) -> Path:
        """Train the case's stages that are not trained yet, with `more` settings, and return its policy's folder."""
        start: dict[str, object] = {}
        for run in self.plan.runs(changes):
            self._train(run, changes, seed, **more, **{"ppo_max_steps": 0} if run.stage == "sft" else start)
            start = {"sft_model": str(self.plan.run_folder(run, seed) / "sft")}
        return self.policy_folder(changes, seed)

    def policy_folder(self, changes: Changes, seed: int) -> Path:
        """The folder of the case's policy, whether or not it is trained."""
        last = self.plan.runs(changes)[-1]
        return self.plan.run_folder(last, seed) / last.stage

    def trained_with(self, changes: Changes, known: Collection[str] | None = None) -> str:
        """A hash of what decides the case's policy, beside its seed.

        Args:
            changes: The case's.
            known: The settings of the release whose hash this is compared with. A later one counts only if it is set.
        """
        settings, fields = self._settings(changes), flat_fields()
        decisive = {
            name: value
            for name, value in flatten(settings).items()
            if name in _TRAINING_SETTINGS and (known is None or name in known or value != fields[name].default)
        }
        specs = parse_specs(settings.reward + settings.aux_loss, settings.reward_options)
        mix = [(spec.name, spec.weight) for spec in specs]
        options = [spec.options for spec in parse_specs(settings.reward, deciding(settings.reward_options))]
        files = list(files_of_rewards(specs).values())
        recipe = [self.plan.recipe.code, settings.recipe_options] if self.plan.recipe else []
        return digest(decisive, mix, options, files, file_digest(self.shared["data"]), *recipe)

    def completions(self, model: Path, changes: Changes, seed: int) -> dict[str, str]:
        """The best completion for each scored row. Cases that differ only in the ranker rank the same candidates."""
        settings = self._settings(new := self.plan.in_effect(changes))
        decoding = {name: new[name] for name in InferenceSettings.model_fields if name in new and name != "k"}
        decoding_label = label(f"{self.split}-k{settings.k}", decoding)
        ranking_label = label(decoding_label, {name: new[name] for name in new if name == "ranker"})
        candidates = model.parent / f"candidates-{decoding_label}.json"
        # Kept in memory alone, since a ranker's code may change between runs.
        key = (candidates, tuple(settings.ranker))
        if key not in self.ranked:
            self.ranked[key] = self._rank(model, changes, seed, candidates)
        shown = filter_toxic(self.toxicity_filter, self.ranked[key])
        write_predictions(model.parent / f"predictions-{ranking_label}.jsonl", self.scored_rows, shown)
        return {row["id"]: group[0].text for row, group in zip(self.scored_rows, self.ranked[key], strict=True)}

    def inference(self, model: Path, changes: Changes) -> tuple[PolicyProcessor, WeightedSum]:
        """The processor, with the case's decoding, and its ranker.

        The case's training rewards do not rank, or equal weights would get unequal scores.
        """
        settings, processor = self._settings(self.plan.in_effect(changes)), load_processor(model)
        decoding, ranker = Decoding.of(settings), WeightedSum([])
        if decoding.k > 1 and decoding.method != "greedy":
            rows = prepare_rows(self.scored_rows, processor, decoding, launch.state().device)
            rewards = rewards_of_run(settings.ranker or self.shared["reward"], self.machine)
            ranker = usable_ranker(rewards, processor, rows, is_named=bool(settings.ranker))
            self.ranker_models |= ranker.provenance().reward_models
        # With no ranker, nothing could choose among several.
        processor.decoding = replace(decoding, k=1) if decoding.method == "sample" and not ranker.rewards else decoding
        return processor, ranker

    def all_rewards(self, cases: Mapping[Key, Changes]) -> WeightedSum:
        """Every reward of any of the cases, once. Each is the same for all seeds, so their scores can be compared."""
        specs: dict[str, str] = {}
        functions: dict[str, WeightedReward] = {}
        for (_, name), changes in cases.items():
            observed = self.plan.observed(changes)
            named = [*self._settings(self.plan.in_effect(changes)).reward, *observed.specs]
            specs |= {spec.source: spec.text for spec in parse_specs(named)}
            for code, reward in observed.functions.items():
                is_taken = any(other.name == reward.name for other in functions.values())
                functions.setdefault(code, replace(reward, name=f"{reward.name} ({name})") if is_taken else reward)
        return rewards_of_run([*specs.values(), WeightedSum(list(functions.values()))], self.machine)

    def _rank(self, model: Path, changes: Changes, seed: int, candidates: Path) -> list[list[Candidate]]:
        (processor, ranker), device = self.inference(model, changes), launch.state().device
        rows = prepare_rows(self.scored_rows, processor, processor.decoding, device)

        def generate() -> dict[str, Any]:
            logger.info("Generating for the %s split: seed %d, %s.", self.split, seed, model.parent.name)
            encoder = PromptEncoder(load_policy(model, self.precision).to(device).eval(), processor, self.precision)
            return generate_completions(encoder, rows, processor.decoding, seed, self.precision)._asdict()

        if candidates.exists() and is_damaged(candidates):
            logger.warning("%s is damaged, so its completions are generated again.", candidates)
        prompts = [processor.reward_prompt(row) for row in rows]
        key = digest(fingerprint(str(model)), asdict(processor.decoding), prompts, file_digest(self.shared["data"]))
        completions = Completions(**CompletionCache(candidates, key).get("comments", generate))
        return rank(ranker if ranker.rewards else None, as_at_inference(rows, processor), prompts, completions)

    def _with_detector(self, changes: Changes) -> Changes:
        """Point the rewards that would train a detector at the study's shared one."""
        return changes | {
            name: [parse_spec(spec).with_trained(self.detector) for spec in changes[name]]
            for name in _REWARDS
            if name in changes
        }

    def _settings(self, changes: Changes, **more: object) -> Settings:
        return self.plan.case(self.shared | self._with_detector(changes), **more)

    def _train(self, run: StageRun, changes: Changes, seed: int, **more: object) -> None:
        if (folder := self.plan.run_folder(run, seed)) in self.trained:
            return
        logger.info("Run %d of the study: seed %d, %s.", len(self.trained) + 1, seed, run.name)
        settings = self._settings(run.changes, **more, seed=seed, output_dir=folder)
        try:
            if self.plan.recipe:
                self.plan.recipe.train(run.stage, settings, self.plan.observed(changes), self.detector)
            else:
                train_policy(settings)
        except UserError as error:
            if not has_work(folder / run.stage):
                raise
            raise UserError(f"{error}\nTo train only this run again, delete it from each seed: {run.name}") from None
        self.trained.add(folder)
        # Dozens of finished stages would otherwise keep their weights twice.
        if launch.state().is_main_process and not settings.keep_optimizer_state:
            for checkpoint in checkpoints_in(folder / run.stage):
                discard(checkpoint)


def _kept_filter(settings: Settings) -> ToxicityFilter | None:
    """The toxicity filter that is asked for, or else that of the study's earlier runs or of its starting model."""
    for folder in (*sorted(settings.folder.glob("seed-*/*/")), settings.folder):
        if (kept := with_kept_filter(settings.model_copy(update={"output_dir": str(folder)}))).withhold_toxic:
            return asked_filter(kept)
    return None


def check_study_outputs(folder: Path, inputs: Sequence[str | Path | None]) -> None:
    """Refuse to replace an input with a file of the study. Each run checks its own folder, for its own inputs."""
    files = [folder / name for name in (SPLIT, *FILES)]
    files += [path for kind in ("predictions", "candidates") for path in folder.glob(f"seed-*/*/{kind}-*")]
    check_outputs(files, inputs=inputs)


def _write_split(plan: Plan, table: Path) -> None:
    settings, rows, cases = plan.settings, plan.splits.rows, plan.case_settings
    inputs = [path for case in (settings, *cases) for path in named_inputs(flatten(case))]
    check_study_outputs(plan.folder, inputs + [path for row in plan.rows for path in images_of(row)])
    if not table.exists():
        comparison_folder(table.parent, "study").refuse_other_files()
    device, shared = launch.state().device, run_extractors(settings, _parts([settings], plan), plan.rows)
    # Every case's parts are extracted before any training. They stay in the cache and out of the table, which would
    # otherwise change when a case is added.
    fill_context(rows, run_extractors(settings, _parts(cases, plan), plan.rows), device, task=None)
    text = json_lines(fill_context(rows, shared, device, task=plan.task))
    existing = table.read_text(encoding="utf-8", errors="replace") if table.exists() else None
    if existing != text and not (existing and is_earlier_study_table(table, existing, settings, shared, device)):
        write_text(table, text)


def _parts(cases: Sequence[Settings], plan: Plan) -> list[str]:
    """The parts of the paper's prompt that any of the cases has. A run extracts those that its template names."""
    if plan.has_own_prompts:
        return []
    return [part for part in PARTS if any(part in case.prompt_parts for case in cases)]
