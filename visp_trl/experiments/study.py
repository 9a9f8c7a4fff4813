"""An ablation's folder, in which a stage or a set of candidates that several cases need is made once."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.posts import read_posts
from visp_trl.data.splits import by_split
from visp_trl.errors import UserError
from visp_trl.evaluation.predictions import write_predictions
from visp_trl.generation.selection import rank
from visp_trl.generation.writing import Comments, as_prompted, write_comments
from visp_trl.models.collation import PromptCollator
from visp_trl.models.policy import VispModel
from visp_trl.models.processor import Decoding, VispProcessor
from visp_trl.pipeline import processes
from visp_trl.pipeline.evaluate import check_judge
from visp_trl.pipeline.inputs import read_generator_rows
from visp_trl.pipeline.policies import run_rewards, starting_policy
from visp_trl.pipeline.train import train_dip, train_policy
from visp_trl.scoring.loading import load_rewards, parse_spec
from visp_trl.settings.ablations import CHANGE_INFERENCE, CHANGE_PPO, Changes
from visp_trl.settings.loading import flatten, load_settings
from visp_trl.settings.schema import PARTS, InferenceSettings, Settings
from visp_trl.storage import digest, json_lines, read_json, write_json, write_text
from visp_trl.trainers.checkpoints import checkpoints_in, discard

logger = logging.getLogger(__name__)

_REWARDS = ("reward", "ranker")
_LONGEST_LABEL = 120


class Study:
    """Every case and seed gets the same split of the posts, and the same detector."""

    def __init__(self, settings: Settings, cases: Sequence[Changes], precision: str) -> None:
        self.base, self.folder = flatten(settings), Path(str(settings.output_dir)).absolute()
        self.precision = precision
        self.trained: set[Path] = set()
        self.chosen: dict[tuple[Path, tuple[str, ...]], list[str]] = {}
        each = [load_settings(None, **self.base | changes) for changes in cases]
        specs = {spec for one in (settings, *each) for spec in one.reward + one.ranker}
        _check_cases(each, [spec for spec in sorted(specs) if not parse_spec(spec).uses_own_dip])

        table = self.folder / "split.jsonl"
        with processes.state().main_process_first():
            _write_split(settings, [part for part in PARTS if any(part in one.prompt_parts for one in each)], table)
        self.posts = by_split(read_posts(table), settings.seed)
        self.split, self.scored_posts = settings.report_split, list(self.posts[settings.report_split])
        self.detector = Path()
        if any(parse_spec(spec).uses_own_dip for spec in specs):
            self.detector = train_dip(settings.model_copy(update={"output_dir": str(self.folder / "detector")}))
        self.shared: dict[str, Any] = {"data": str(table), "columns": [], "reward_data": None, "reward_images": None}
        self.shared |= self._with_detector({name: self.base[name] for name in _REWARDS})

    def train(self, changes: Changes, seed: int) -> Path:
        """The folder of the case's policy."""
        settings = self._settings(changes)
        learnt = {name: value for name, value in self._new(changes).items() if name not in CHANGE_INFERENCE}
        if settings.sft.skipped:
            return self._stage("ppo", learnt, seed)
        early = {name: value for name, value in learnt.items() if name not in CHANGE_PPO}
        sft = self._stage("sft", early, seed, ppo_max_steps=0)
        return sft if settings.ppo.skipped else self._stage("ppo", learnt, seed, sft_model=str(sft))

    def comments(self, model: Path, changes: Changes, seed: int) -> list[str]:
        """The best comment for each scored post. Cases that differ in the ranker alone rank the same candidates."""
        settings, new = self._settings(changes, mixed_precision=self.precision), self._new(changes)
        drawn = {name: new[name] for name in InferenceSettings.model_fields if name in new and name != "k"}
        drawing = _label(f"{self.split}-k{settings.k}", drawn)
        ranks_by = "ranker" if settings.ranker else "reward"
        ranking = _label(drawing, {ranks_by: new[ranks_by]} if ranks_by in new else {})
        candidates = model.parent / f"candidates-{drawing}.json"
        # Kept in memory alone, since a ranker's code may change between runs.
        key = (candidates, tuple(settings.ranker or settings.reward))
        if key not in self.chosen:
            self.chosen[key] = self._best(model, settings, seed, candidates)
        write_predictions(model.parent / f"predictions-{ranking}.jsonl", self.scored_posts, self.chosen[key])
        return self.chosen[key]

    def _best(self, model: Path, settings: Settings, seed: int, candidates: Path) -> list[str]:
        processor, decoding = VispProcessor.from_pretrained(model), Decoding.of(settings)
        posts = as_prompted(self.scored_posts, processor, decoding)
        if not candidates.exists():
            policy = VispModel.from_pretrained(model).to(processes.state().device).eval()
            collator = PromptCollator(policy, processor, self.precision)
            write_json(candidates, write_comments(collator, posts, decoding, seed, self.precision)._asdict())
        comments = Comments(**read_json(candidates))
        ranker = run_rewards(settings, settings.ranker or settings.reward) if comments.k > 1 else None
        return [own[0].text for own in rank(ranker, posts, [processor.prompt(post) for post in posts], comments)]

    def _new(self, changes: Changes) -> Changes:
        return {name: value for name, value in changes.items() if value != self.base[name]}

    def _with_detector(self, changes: Changes) -> Changes:
        return changes | {
            name: [parse_spec(spec).with_dip(self.detector) for spec in changes[name]]
            for name in _REWARDS
            if name in changes
        }

    def _settings(self, changes: Changes, **more: Any) -> Settings:
        return load_settings(None, **self.base | self.shared | self._with_detector(changes) | more)

    def _stage(self, stage: str, changes: Changes, seed: int, **more: Any) -> Path:
        run = self.folder / f"seed-{seed}" / _label(stage, changes)
        if run not in self.trained:
            logger.info("Seed %d: %s", seed, run.name)
            train_policy(self._settings(changes, **more, seed=seed, output_dir=run))
            self.trained.add(run)
            # Dozens of finished stages would otherwise keep gigabytes of optimizer state each.
            for checkpoint in checkpoints_in(run / stage) if processes.state().is_main_process else ():
                discard(checkpoint)
        return run / stage


def _label(start: str, changes: Changes) -> str:
    """A file name of its own for each set of changes."""
    values = {name: "+".join(one) or "none" if isinstance(one, list) else one for name, one in changes.items()}
    label = ",".join([start, *(f"{name}-{value}" for name, value in sorted(values.items()))])
    safe = re.sub(r"[^\w,.+=-]", "_", label, flags=re.ASCII)[:_LONGEST_LABEL]
    return label if safe == label else f"{safe}-{digest(label)[:8]}"


def _check_cases(cases: Sequence[Settings], ready_rewards: Sequence[str]) -> None:
    """A wrong name in the last case must not wait for the others to train."""
    check_judge(cases[0].judge, [load_rewards(ready_rewards)])
    for one in {(one.text_model, one.image_encoder): one for one in cases}.values():
        starting_policy(one)
    for one in cases:
        Decoding.of(one).check_controls(one.controls)
        if one.sft.skipped and one.ppo.skipped:
            raise UserError("A case skips both SFT and PPO, so there is nothing to train.")


def _write_split(settings: Settings, parts: Sequence[str], table: Path) -> None:
    rows = read_generator_rows(settings)
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    splits = by_split(rows, settings.seed)
    if not len(splits[settings.report_split]):
        raise UserError(f"{settings.data} has no {settings.report_split} post to compare the cases on.")
    if table.parent.exists() and not table.exists() and any(table.parent.iterdir()):
        raise UserError(f"{table.parent} holds other files. Choose another --output_dir.")
    posts = [row for split in splits.values() for row in split]
    # Every case's parts are extracted before any training. They stay in the cache and out of the table, which would
    # otherwise change when a case is added.
    fill_context(posts, choose_extractors(parts, asked, rows))
    write_text(table, json_lines(fill_context(posts, choose_extractors(settings.prompt_parts, asked, rows))))
