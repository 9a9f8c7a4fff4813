"""Train a study's runs with the user's recipe, and find out from it which cases may share their SFT."""

import ast
import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from transformers import set_seed

from visp_trl import launch
from visp_trl.errors import UserError
from visp_trl.jobs import recipes
from visp_trl.jobs.code_digests import value_digest
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.pipeline.recipe import describe
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.scopes import set_to
from visp_trl.scoring.fingerprints import CODE_OF, code_files
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.specs import parse_spec
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings.ablations import Changes
from visp_trl.settings.loading import flatten
from visp_trl.settings.recipe_options import options_of
from visp_trl.settings.schema import Settings
from visp_trl.storage import STAMP, digest, write_json
from visp_trl.trainers.sft import SFTTrainer

RECIPE_COPY = "recipe.json"
"""In a run's folder: the source of the recipe that trained it."""
_THE_STUDYS = ("output_dir", "seed", "data")


@dataclass
class Observed:
    """What a recipe did with one case's settings, as far as it has been run."""

    changes: Changes = field(default_factory=dict)
    """The settings that its code changed."""
    given_to_sft: dict[str, str] = field(default_factory=dict)
    """A hash of each other thing by which it shapes SFT. It is empty where SFT is the package's own."""
    rewards_at_opening: dict[str, Any] = field(default_factory=dict)
    """The names and hashes of the rewards that it gave `open_run`, by which SFT may choose its checkpoint."""
    specs: list[str] = field(default_factory=list)
    """The SPECs that it added to the rewards."""
    functions: dict[str, WeightedReward] = field(default_factory=dict)
    """Its other rewards, by a hash of their code."""


class Recipe:
    """A recipe's file, which is run as it is, from the top, for each of a study's runs.

    Args:
        path: The file. It ends in `run_recipe`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.source = path, _source_of(path)

    @property
    def code(self) -> str:
        """A hash of its code, without comments and layout."""
        return digest([ast.dump(ast.parse(text)) for text in self.source.values()])

    def rehearse(self, settings: Settings, extracts_all: bool) -> Observed:
        """Run it up to its first stage, with every check of `open_run`. Nothing is trained or written."""
        observed, passed, at_opening = Observed(), deepcopy(flatten(settings)), dict[str, Any]()

        def hear(step: str, run: Run, **given: Any) -> None:
            if step == "open":
                observed.changes = _changed(passed, flatten(given["asked"]))
                at_opening.update(settings=deepcopy(flatten(run.settings)), inputs=_input_hashes(run))
                observed.rewards_at_opening = describe(run.extra_rewards, [], run.settings)
                _note_rewards(run.extra_rewards, run, observed)
            else:
                observed.changes |= _changed(at_opening["settings"], flatten(run.settings))
                observed.given_to_sft = _changed(at_opening["inputs"], _input_hashes(run))
                if step == "sft":
                    parts = [*given["callbacks"], *{given["trainer_class"]} - {SFTTrainer}]
                    observed.given_to_sft |= {"code": _code_hash(parts)} if parts else {}
                elif not run.settings.sft.skipped:
                    raise UserError(f"{self.path} does not call `train_sft`. Add the call, or pass --sft_max_steps 0.")
                raise recipes.Leave

        package = logging.getLogger("visp_trl")
        level = package.level
        package.setLevel(max(level, logging.WARNING))  # or it would seem that a run begins
        try:
            self._run(settings, settings, recipes.Watcher(hear, is_rehearsal=True, extracts_all=extracts_all))
        finally:
            package.setLevel(level)
        if taken := [name for name in _THE_STUDYS if name in observed.changes]:
            raise UserError(f"{self.path} sets `{taken[0]}`, which a study gives each run. Leave it to the command.")
        return observed

    def train(self, stage: str, settings: Settings, observed: Observed, detector: Path) -> None:
        """Run it until `stage` is trained, and add the rewards that it gives that stage to `observed`.

        Args:
            stage: "sft" or "ppo".
            settings: The run's.
            observed: What its rehearsal found.
            detector: The study's, which stands for the one that the run would train.
        """
        folder, is_main = settings.folder, launch.state().is_main_process
        is_new = not is_finished(folder / stage)

        def hear(step: str, run: Run, **given: Any) -> None:
            if step == "open" and run.inputs.reward_stage:
                raise UserError(
                    f"{self.path} adds a reward that trains. Name it in --reward, so that all cases share it."
                )
            if step == "open" and is_main and not is_finished(folder / stage):
                write_json(folder / RECIPE_COPY, {**STAMP, "files": self.source})
            if step == stage == "ppo":
                rewards = given["rewards"]
                rewards[:] = [_with_detector(reward, detector) for reward in rewards]
                _note_rewards(rewards, run, observed)
            if step == "export" or (step, stage) == ("ppo", "sft"):
                raise recipes.Leave

        # SFT is known by what the recipe makes of its flags, so that cases with other values can open it again.
        stored = settings.model_copy(update={"recipe_options": {}}) if stage == "sft" else settings
        self._run(settings, stored, recipes.Watcher(hear))
        launch.state().wait_for_everyone()
        if not is_finished(folder / stage):
            raise UserError(f"{self.path} does not call `train_{stage}`. Add the call, or pass --{stage}_max_steps 0.")
        if stage == "sft" and is_new and is_main:
            self._refuse_rewritten(folder / stage)

    def _run(self, settings: Settings, stored: Settings, watching: recipes.Watcher) -> None:
        if _source_of(self.path) != self.source:
            raise UserError(f"{self.path} has changed while the study ran. Run the command again to go on with it.")

        def drive(job: Callable[..., object], options_class: type | None) -> None:
            options = [options_of(settings, options_class)] if options_class else []
            with set_to(recipes.watcher, watching):
                job(stored.model_copy(deep=True), *options)

        set_seed(settings.seed)  # a module that the recipe makes starts alike in every case
        recipes.execute(self.path, drive)

    def _refuse_rewritten(self, stage: Path) -> None:
        """Other cases would start from weights that the recipe saved for this one."""
        finished = (stage / RESULT).stat().st_mtime_ns
        if any(weights.stat().st_mtime_ns > finished for weights in stage.glob("*.safetensors")):
            (stage / RESULT).unlink()
            raise UserError(
                f"{self.path} saves over SFT's weights after `train_sft`, so cases could not share them. Change the "
                "model in a callback's `on_train_end`, or in a `trainer_class`."
            )


def _source_of(path: Path) -> dict[str, str]:
    return {name: decode_source(file.read_bytes()) for name, file in code_files(path).items()}


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if value != before.get(name)}


def _input_hashes(run: Run) -> dict[str, Any]:
    inputs = run.inputs
    rows = fingerprint_splits({**inputs.splits, "extra": inputs.extra_rows})
    return {"rows": rows, "processor": value_digest(vars(inputs.processor))}


def _code_hash(parts: Sequence[object]) -> str:
    """Hash callbacks and a trainer's class. A library's callback counts by its attributes."""
    return value_digest([(part, {} if isinstance(part, type) else getattr(part, "__dict__", {})) for part in parts])


def _with_detector(reward: str | RewardFunction, detector: Path) -> str | RewardFunction:
    return spec.with_trained(detector) if isinstance(reward, str) and (spec := parse_spec(reward)).trains else reward


def _note_rewards(rewards: Sequence[str | RewardFunction], run: Run, observed: Observed) -> None:
    for given in rewards:
        if isinstance(given, str):
            observed.specs.append(given)
            continue
        for reward in WeightedSum.of(given).rewards:
            described = describe([WeightedSum([reward])], [], run.settings)
            code = {name: hashed for name, hashed in described.items() if name.startswith(CODE_OF)}
            observed.functions.setdefault(digest(code), reward)
