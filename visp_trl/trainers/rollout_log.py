"""Log a step's rollouts: metrics over all processes, and a few samples, in a file and for `--report_to`."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback, integrations

from visp_trl.data.rows import Row
from visp_trl.evaluation.diversity import commonest_opening, distinct_n
from visp_trl.scoring.weighted_sum import or_none
from visp_trl.trainers.callbacks import StepLog
from visp_trl.trainers.policy_trainer import PolicyTrainer
from visp_trl.trainers.rollout import Rollout

logger = logging.getLogger(__name__)

_COLLAPSE_SHARE = 0.5
_COLLAPSE_MIN_CANDIDATES = 8
_PROMPTS_KEPT = 4
_NOT_COPIED = {"stage", "step", "prompt", "candidates", "image", "images"}
_OF_EVERY_CANDIDATE = {"text", "reward", "rewards", "kl", "logprob", "tokens"}
_MARKUP = re.compile(r"[\\`*_\[\]<>|&]")


class RolloutLog(StepLog):
    """The file of sampled completions. It also warns, once, if they are nearly all the same."""

    def __init__(self, path: Path, trainer: PolicyTrainer) -> None:
        super().__init__(path, "ppo")
        self.trainer, self.warned = trainer, False
        self._unreported: list[dict[str, Any]] = []

    def record(self, rollouts: Sequence[Rollout], step: int, writes: bool) -> dict[str, float]:
        """Log samples, and return the metrics. An undefined one is NaN, so that all processes give the same names."""
        groups = [group for rollout in rollouts for group in zip(rollout.rows, _candidates(rollout), strict=True)]
        examples = gather_object(
            [
                (self._cells(row) if place < _PROMPTS_KEPT else {}) | {"candidates": candidates}
                for place, (row, candidates) in enumerate(groups)
            ]
        )
        logged = gather_object([rollout.scores.metrics for rollout in rollouts])
        tied = gather_object([is_tied for rollout in rollouts for is_tied in rollout.is_tied.tolist()])
        candidates = [candidate for example in examples for candidate in example["candidates"]]
        texts = [candidate["text"] for candidate in candidates]
        if writes:
            self._unreported = examples[:_PROMPTS_KEPT]
            self.append(step, self._unreported)
            self._warn_of_collapse(texts)
        tokens = sum(candidate["tokens"] for candidate in candidates)
        summary = {name: _mean(values.get(name) for values in logged) for metrics in logged for name in metrics}
        summary |= {
            "reward": _mean(candidate["reward"] for candidate in candidates),
            "tied_prompts": fmean(tied),
            "kl": fmean(candidate["kl"] for candidate in candidates),
            "entropy": -sum(candidate["logprob"] for candidate in candidates) / tokens,
            "length": tokens / len(candidates),
            "distinct_2": distinct_n(texts, 2),
            "commonest_opening": commonest_opening(texts),
        }
        for name in candidates[0]["rewards"]:
            summary[f"reward/{name}"] = _mean(candidate["rewards"][name] for candidate in candidates)
        return summary

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Send the latest samples to each integration that has tables."""
        for callback in self.trainer.callback_handler.callbacks if self._unreported else ():
            if send := next((send for kind, send in _SENDERS.items() if isinstance(callback, kind)), None):
                send(_as_table(self._unreported, state.global_step), state.global_step, callback)
        self._unreported = []

    def _cells(self, row: Row) -> dict[str, Any]:
        """A row's prompt and the columns that the rewards read: all of them, for a reward that may read any."""
        reads = [reward.function.reads for reward in self.trainer.reward.rewards] if self.trainer.reward else []
        read = [
            name for name in row if any(each.may_read_more or name in each.required | each.optional for each in reads)
        ]
        cells = {
            "id": row.get("id"),
            "target": row.get("target"),
            "prompt": self.trainer.processing_class.reward_prompt(row),
        }
        return cells | {name: row[name] for name in read if name not in _NOT_COPIED}

    def _warn_of_collapse(self, texts: list[str]) -> None:
        text, count = Counter(texts).most_common(1)[0]
        if not self.warned and len(texts) >= _COLLAPSE_MIN_CANDIDATES and count > _COLLAPSE_SHARE * len(texts):
            self.warned = True
            logger.warning(
                "The policy is collapsing: %d of %d candidates are %r. "
                "Raise --ppo_kl_coef, or lower --ppo_learning_rate.",
                *(count, len(texts), text),
            )


def _mean(values: Iterable[float | None]) -> float:
    given = [value for value in values if value is not None]
    return fmean(given) if given else math.nan


def _candidates(rollout: Rollout) -> list[list[dict[str, Any]]]:
    sums = torch.stack([rollout.kl, rollout.logprobs, rollout.candidates.mask.float()], dim=-1).sum(2).flatten(0, 1)
    scores, texts = rollout.scores, [text for group in rollout.texts for text in group]
    candidates = [
        {name: cells[index] for name, cells in scores.extras.items()}
        | {"text": text, "reward": or_none(scores.total[index]), "kl": kl, "logprob": logprob, "tokens": int(tokens)}
        | {"rewards": {name: or_none(part[index]) for name, part in scores.parts.items()}}
        for index, (text, (kl, logprob, tokens)) in enumerate(zip(texts, sums.tolist(), strict=True))
    ]
    k = len(rollout.texts[0])
    return [candidates[start : start + k] for start in range(0, len(candidates), k)]


def _as_table(examples: Sequence[dict[str, Any]], step: int) -> pd.DataFrame:
    """One line for each completion. The data's cells become texts, since a table's column has one type."""
    lines = []
    for example in examples:
        cells = {name: _as_text(cell) for name, cell in example.items() if name != "candidates" and cell is not None}
        for candidate in example["candidates"]:
            parts = {f"reward/{name}": score for name, score in candidate["rewards"].items()}
            extras = {name: _as_text(cell) for name, cell in candidate.items() if name not in _OF_EVERY_CANDIDATE}
            scored = {"completion": candidate["text"], "reward": candidate["reward"]} | parts
            lines.append({"step": step} | cells | extras | scored)
    table = pd.DataFrame(lines)
    return table.astype(object).where(table.notna(), None)


def _as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _as_markdown(table: pd.DataFrame) -> str:
    """A table in which every cell stays text."""

    def line(cells: Iterable[object]) -> str:
        texts = ("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        plain = (_MARKUP.sub(lambda found: f"&#{ord(found[0])};", text) for text in texts)
        return f"| {' | '.join('<br>'.join(text.splitlines()) for text in plain)} |"

    return "\n".join(map(line, [table.columns, ["---"] * len(table.columns), *table.values]))


def _log_as_table_of(library: str, table: pd.DataFrame) -> None:
    module = import_module(library)
    module.log({"samples": module.Table(dataframe=table)})


_SENDERS: dict[type[TrainerCallback], Callable[[pd.DataFrame, int, Any], object]] = {
    integrations.TensorBoardCallback: lambda table, step, callback: callback.tb_writer.add_text(
        "samples", _as_markdown(table), step
    ),
    integrations.WandbCallback: lambda table, *_: _log_as_table_of("wandb", table),
    integrations.TrackioCallback: lambda table, *_: _log_as_table_of("trackio", table),
    integrations.MLflowCallback: lambda table, step, _: import_module("mlflow").log_table(
        table, f"samples/{step}.json"
    ),
    integrations.CometCallback: lambda table, step, _: (
        import_module("comet_ml").get_running_experiment().log_table(f"samples-{step}.csv", table)
    ),
}
