"""Plan a study: check its cases, and name the runs that they need. Cases that give a run the same name share it."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from visp_trl.data.examples import prompt_fields
from visp_trl.data.run_rows import read_run_rows
from visp_trl.data.splits import by_split
from visp_trl.data.task import DEFAULT_TASK
from visp_trl.errors import UserError
from visp_trl.experiments.comparison import Key
from visp_trl.experiments.recipe import Observed, Recipe
from visp_trl.pipeline import task
from visp_trl.pipeline.policies import starting_policy
from visp_trl.pipeline.run_folder import has_work, is_finished
from visp_trl.policies.processor import Decoding
from visp_trl.reports.independence import check_judge
from visp_trl.scoring.inference import usable_ranker
from visp_trl.scoring.loading import load_existing
from visp_trl.scoring.specs import option_names, parse_specs
from visp_trl.settings.ablations import CHANGE_INFERENCE, CHANGE_RL_STAGE, Changes, as_word
from visp_trl.settings.loading import flatten, with_changes
from visp_trl.settings.reward_options import refuse_unknown_rewards
from visp_trl.settings.schema import PolicySettings, Settings
from visp_trl.storage import digest
from visp_trl.trainers.aux_losses import load_losses

logger = logging.getLogger(__name__)

POLICY_SETTINGS = set(PolicySettings.model_fields) - {*CHANGE_RL_STAGE, "ranker", "prompt_parts"}
"""The settings that build a policy."""
_LONGEST_LABEL = 120


class StageRun(NamedTuple):
    """A run that trains one stage, once for each seed."""

    stage: str
    name: str
    """Its folder's, within that of the seed."""
    changes: Changes


class Plan:
    """The runs of a study. Making it checks every case, and trains and writes nothing.

    Args:
        settings: What the cases have in common.
        cases: Each case's changes to those settings.
        recipe: Trains the runs. By default `visp train` does.
        extracts_all: Whether a recipe's rehearsal gets every row's OCR text, caption and objects.
    """

    def __init__(
        self, settings: Settings, cases: Mapping[Key, Changes], recipe: Recipe | None, extracts_all: bool = True
    ) -> None:
        self.cases, self.recipe, self.extracts_all = cases, recipe, extracts_all
        self.folder = settings.folder.absolute()
        fitted, self.task = task.with_task(settings)
        self.rows = read_run_rows(fitted, fields=prompt_fields(fitted))
        fitted, self.task = task.with_table_prompts(self.rows, fitted, self.task)
        self.has_own_prompts = fitted.prompt_template is not None
        brings_rewards = recipe or all("reward" in changes for changes in cases.values())
        if brings_rewards and "reward" not in fitted.model_fields_set and self.task.name != DEFAULT_TASK:
            fitted = fitted.model_copy(update={"reward": list(self.task.default_rewards)})  # and no detector
        fitted = task.fitted_to(self.rows, fitted, self.task)
        self.settings = settings.model_copy(
            update={name: getattr(fitted, name) for name in ("sft", "reward", "ranker")}
        )
        self.base = flatten(self.settings)
        self.splits = by_split(self.rows, settings.seed)
        if not self.splits[settings.report_split]:
            raise UserError(f"{settings.data} has no {settings.report_split} example to compare the cases on.")
        self._observed: dict[str, Observed] = {}
        self.case_settings = [with_changes(self.base, **changes) for changes in cases.values()]
        self._check(self.case_settings)
        for key, changes in cases.items():
            try:
                if not self.runs(changes):
                    raise UserError("It skips both SFT and RL, so there is nothing to train.")
            except UserError as error:
                raise UserError(f"{':'.join(key)}: {error}") from None

    @property
    def trains_detector(self) -> bool:
        texts = [text for case in (self.settings, *self.case_settings) for text in (*case.reward, *case.ranker)]
        return any(spec.trains_detector for spec in parse_specs(texts))

    def observed(self, changes: Changes) -> Observed:
        """What the recipe does with the case. It is rehearsed once for all the cases that train alike."""
        trained = self._trained(changes)
        if self.recipe and digest(trained) not in self._observed:
            logger.info("Trying %s with %s.", self.recipe.path, trained or "the command's settings")
            settings = self.case(trained, output_dir=self.folder / ".rehearsal")
            self._observed[digest(trained)] = self.recipe.rehearse(settings, self.extracts_all)
        return self._observed.setdefault(digest(trained), Observed())

    def in_effect(self, changes: Changes) -> Changes:
        """The case's differences from the command's settings, with those that the recipe's code makes."""
        return self._differences(changes | self.observed(changes).changes)

    def case(self, changes: Changes, **more: object) -> Settings:
        """The settings with these changes, and with only the options of their own rewards."""
        settings = with_changes(self.base, **changes | more)
        names = option_names(parse_specs(settings.reward), parse_specs(settings.ranker), judge=settings.judge)
        settings.reward_options = {name: options for name, options in settings.reward_options.items() if name in names}
        return settings

    def fitted(self, settings: Settings) -> Settings:
        """A case's settings with the prompt and the data that its runs take from the task and the table."""
        return task.with_table_prompts(self.rows, *task.with_task(settings))[0]

    def runs(self, changes: Changes) -> list[StageRun]:
        """The case's SFT run and its RL run, without any that it skips."""
        trained, observed = self._trained(changes), self.observed(changes)
        settings, flags = with_changes(self.base, **self.in_effect(changes)), self.settings.recipe_options
        later = {*CHANGE_RL_STAGE, *CHANGE_INFERENCE, *(name for name in flags if not name.startswith("sft_"))}
        given = observed.given_to_sft
        if settings.sft.is_chosen_by_reward:
            later -= {"reward", *CHANGE_INFERENCE}
            given = given | observed.rewards_at_opening
        elif settings.ppo.skipped and "strength" in settings.controls:
            later -= {"reward"}  # it labels SFT's examples
        before_rl, by_recipe = (
            {name: side[name] for name in side.keys() - later} for side in (trained, observed.changes)
        )
        mark = {"recipe": digest(by_recipe, given)[:8]} if by_recipe or given else {}
        # A recipe may read any setting before SFT, so it gets them all, and `mark` tells what it made of them.
        for_sft = (
            {name: trained[name] for name in trained if name != "reward"} | before_rl if self.recipe else before_rl
        )
        runs = [] if settings.sft.skipped else [StageRun("sft", label("sft", before_rl | mark), for_sft)]
        return runs if settings.ppo.skipped else [*runs, StageRun("ppo", label("ppo", trained | mark), trained)]

    def run_folder(self, run: StageRun, seed: int) -> Path:
        return self.folder / f"seed-{seed}" / run.name

    def describe(self, seeds: Sequence[int]) -> str:
        """What `--dry_run` prints: each run, the cases that share it, and how far it has come."""
        runs: dict[str, tuple[StageRun, list[str]]] = {}
        for key, changes in self.cases.items():
            for run in self.runs(changes):
                runs.setdefault(run.name, (run, []))[1].append(":".join(key))
        sizes = ", ".join(f"{len(split)} {name}" for name, split in self.splits.items())
        lines = [
            f"The plan: {len(self.cases)} case(s) with the seed(s) {' '.join(map(str, seeds))}, in {self.folder}.",
            f"All share one split ({sizes}){' and one detector, which is trained first' * self.trains_detector}.",
            "Each seed has these runs:",
        ]
        left = 0
        for run, users in sorted(runs.values(), key=lambda entry: entry[0].stage != "sft"):
            stages = {seed: self.run_folder(run, seed) / run.stage for seed in seeds}
            states = {
                seed: "finished" if is_finished(path) else "begun" for seed, path in stages.items() if has_work(path)
            }
            left += len(seeds) - list(states.values()).count("finished")
            progress = ", ".join(f"seed {seed} is {state}" for seed, state in states.items())
            lines += [f"  {run.name}{f'  ({progress})' if progress else ''}"]
            lines += [f"      {'shared by' if len(users) > 1 else 'for'} {'; '.join(users)}"]
        return "\n".join([*lines, f"{left} of {len(runs) * len(seeds)} runs are still to train. Nothing was trained."])

    def _differences(self, changes: Changes) -> Changes:
        return {name: value for name, value in changes.items() if value != self.base.get(name)}

    def _trained(self, changes: Changes) -> Changes:
        """The differences that can change the case's weights."""
        settings = with_changes(self.base, **changes)
        idle = () if settings.sft.is_chosen_by_reward or settings.ppo.is_chosen_by_reward else CHANGE_INFERENCE
        return {name: value for name, value in self._differences(changes).items() if name not in idle}

    def _check(self, cases: Sequence[Settings]) -> None:
        """Check every case now, so that a wrong name in the last does not wait for the others to train."""
        settings, options = self.settings, self.settings.reward_options
        texts = {tuple(specs) for case in (settings, *cases) for specs in (case.reward, case.ranker)}
        sums = {specs: parse_specs(specs, options) for specs in sorted(texts)}
        refuse_unknown_rewards(options, option_names(*sums.values(), judge=settings.judge))
        if late := [spec.name for specs in sums.values() for spec in specs if spec.trains == "after_sft"]:
            advice = "Train the preset once, then give its reward/ as --reward."
            raise UserError(f"The cases must share one `{late[0]}`. {advice}")
        mixes = {texts: load_existing(specs, torch.device("cpu"), precision=None) for texts, specs in sums.items()}
        check_judge(settings.judge, list(mixes.values()), options=options)
        by_build = {
            digest(case.model_dump(include=POLICY_SETTINGS), case.ranker and [case.ranker, case.prompt_parts]): case
            for case in cases
        }
        for case in by_build.values():
            usable_ranker(mixes[tuple(case.ranker)], starting_policy(self.fitted(case))[1], self.rows, is_named=True)
        for case in cases:
            load_losses(case.aux_loss, case.algorithm)
            Decoding.of(case).check_controls(case.controls)


def label(start: str, changes: Changes) -> str:
    """A file name of its own for each set of changes."""
    text = ",".join([start, *(f"{name}-{as_word(changes[name])}" for name in sorted(changes))])
    safe = re.sub(r"[^\w,.+=-]", "_", text, flags=re.ASCII)[:_LONGEST_LABEL]
    return text if safe == text else f"{safe}-{digest(text)[:8]}"
