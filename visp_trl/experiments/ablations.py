"""Train the cases of Table 3, each distinct stage once, and write their comments."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.posts import read_posts
from visp_trl.data.splits import by_split
from visp_trl.errors import UserError
from visp_trl.evaluation.predictions import read_predictions
from visp_trl.evaluation.scorers import Scorers
from visp_trl.experiments.comparison import compare_cases
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.hub.cards import public_settings
from visp_trl.pipeline import processes
from visp_trl.pipeline.evaluate import check_judge, detector_in
from visp_trl.pipeline.inputs import read_generator_rows
from visp_trl.pipeline.policies import run_rewards, starting_policy
from visp_trl.pipeline.train import train_dip, train_policy
from visp_trl.scoring.loading import parse_spec
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.ablations import Changes
from visp_trl.settings.loading import flatten, load_settings
from visp_trl.settings.schema import PARTS, Settings
from visp_trl.storage import FORMAT_VERSION, json_lines, write_json, write_text
from visp_trl.trainers.checkpoints import checkpoints_in, discard

logger = logging.getLogger(__name__)

_CHANGE_SFT = ("prompt_parts", "fusion")


def run_ablations(
    settings: Settings, cases: Mapping[str, Mapping[str, Changes]], seeds: Sequence[int]
) -> dict[str, Any]:
    """Writes and returns `ablations.json`. A second call goes on where the first stopped."""
    if settings.ppo.skipped or settings.sft_model or settings.push_to_hub:
        raise UserError(
            "Ablations train their own SFT and PPO stages, and upload nothing. Drop the flag that says otherwise."
        )
    machine, folder = processes.start(settings), Path(str(settings.output_dir))
    check_judge(settings.judge, [])
    starting_policy(settings)
    prompts = [one.get("prompt_parts", settings.prompt_parts) for part in cases.values() for one in part.values()]
    study = _Study(settings, [part for part in PARTS if any(part in prompt for prompt in prompts)])
    models = {
        part: {case: {seed: study.train(changes, seed) for seed in seeds} for case, changes in own.items()}
        for part, own in cases.items()
    }
    if not processes.state().is_main_process:
        return {}

    rows, training = list(study.posts[settings.report_split]), list(study.posts["train"])
    ranker = run_rewards(machine, study.shared["ranker"] or study.shared["reward"])
    comments = {
        part: {
            case: {
                seed: _comments(model, rows, ranker, cases[part][case].get("k", settings.k), seed, machine)
                for seed, model in by_seed.items()
            }
            for case, by_seed in own.items()
        }
        for part, own in models.items()
    }
    scorers = Scorers(rows, training, settings, detector_in(ranker), processes.state().device, machine.mixed_precision)
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "split": settings.report_split,
        "posts": len(rows),
        "seeds": list(seeds),
    }
    report |= compare_cases(comments, rows, training, scorers, settings.seed)
    report |= {"cases": cases, "settings": public_settings(machine)}
    write_json(folder / "ablations.json", report)
    return report


class _Study:
    """Every case and seed gets the same split of the posts, and the same detector."""

    def __init__(self, settings: Settings, parts: Sequence[str]) -> None:
        self.base, self.folder = flatten(settings), Path(str(settings.output_dir)).absolute()
        self.trained: set[Path] = set()
        table = self.folder / "split.jsonl"
        with processes.state().main_process_first():
            _write_split(settings, parts, table)
        self.posts = by_split(read_posts(table), settings.seed)
        self.shared: dict[str, Any] = {"data": str(table), "columns": [], "reward_data": None, "reward_images": None}
        specs = {name: list(map(parse_spec, self.base[name])) for name in ("reward", "ranker")}
        detector = Path()
        if any(spec.uses_own_dip for spec in specs["reward"] + specs["ranker"]):
            detector = train_dip(settings.model_copy(update={"output_dir": str(self.folder / "detector")}))
        for name, own in specs.items():
            self.shared[name] = [spec.with_dip(detector) for spec in own]

    def train(self, changes: Changes, seed: int) -> Path:
        """The folder of the case's policy."""
        changes = {name: value for name, value in changes.items() if name != "k" and value != self.base[name]}
        early = {name: value for name, value in changes.items() if name in _CHANGE_SFT}
        has_sft = not load_settings(None, **self.base).sft.skipped
        start = {"sft_model": str(self._stage("sft", early, seed, ppo_max_steps=0))} if has_sft else {}
        return self._stage("ppo", changes, seed, **start)

    def _stage(self, stage: str, changes: Changes, seed: int, **more: Any) -> Path:
        values = {name: "+".join(one) or "none" if isinstance(one, list) else one for name, one in changes.items()}
        label = ",".join([stage, *(f"{name}-{value}" for name, value in sorted(values.items()))])
        run = self.folder / f"seed-{seed}" / label
        if run not in self.trained:
            logger.info("Seed %d: %s", seed, label)
            train_policy(
                load_settings(None, **self.base | self.shared | changes | more | {"seed": seed, "output_dir": run})
            )
            self.trained.add(run)
            # Dozens of finished stages would otherwise keep gigabytes of optimizer state each.
            for checkpoint in checkpoints_in(run / stage) if processes.state().is_main_process else ():
                discard(checkpoint)
        return run / stage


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


def _comments(model: Path, rows: list[Any], ranker: RewardMix, k: int, seed: int, settings: Settings) -> list[str]:
    path = model.parent / f"predictions-{settings.report_split}-k{k}.jsonl"
    if not path.exists():
        generator = SarcasmGenerator.from_pretrained(
            model, reward=ranker if k > 1 else (), device=processes.state().device, precision=settings.mixed_precision
        )
        generator.cache_images()
        best = [candidates[0].text for candidates in generator.batch(rows, k=k, seed=seed)]
        write_text(
            path, json_lines({"id": row["id"], "prediction": text} for row, text in zip(rows, best, strict=True))
        )
    return read_predictions(path, rows)
