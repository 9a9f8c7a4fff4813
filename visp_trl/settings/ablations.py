"""The six parts of the paper's Table 3, as changes to a run's settings."""

from collections.abc import Sequence
from typing import Any

from visp_trl.errors import UserError, did_you_mean

Changes = dict[str, Any]

# With no loss on the candidates, drawing five would change nothing but the time.
_CE = {"ppo_ce_weight": 1.0, "ppo_weight": 0.0, "ppo_contrastive_weight": 0.0, "ppo_k": 1, "k": 1}
_PROMPTS: Sequence[list[str]] = (
    [],
    ["ocr"],
    ["objects"],
    ["caption"],
    ["ocr", "objects"],
    ["ocr", "caption"],
    ["ocr", "caption", "objects"],
)

# Each case is compared with the first of its part.
CASES: dict[str, dict[str, Changes]] = {
    "a": {"+".join(parts) or "nothing": _CE | {"prompt_parts": parts} for parts in _PROMPTS},
    "b": {
        "ce": _CE,
        "ce+ppo": _CE | {"ppo_k": 5, "ppo_weight": 1.0},
        "ce+cl": _CE | {"ppo_k": 5, "ppo_contrastive_weight": 1.0},
        "ce+ppo+cl": _CE | {"ppo_k": 5, "ppo_weight": 1.0, "ppo_contrastive_weight": 1.0},
    },
    "c": {f"{train},{infer}": {"ppo_k": train, "k": infer} for train, infer in ((5, 1), (5, 5), (1, 1))},
    "d": {str(weight): {"ppo_contrastive_weight": weight} for weight in (0.5, 0.05, 0.1, 1.0)},
    "e": {name: {"ppo_contrastive_weight": 0.0, "ppo_ramp": ramp} for name, ramp in (("without", 0.0), ("with", 1.0))},
    "f": {"without": {"fusion": "none"}, "with": {"fusion": "cls"}},
}


def choose_cases(names: Sequence[str]) -> dict[str, dict[str, Changes]]:
    """A name is a part, such as `b`, or one case, such as `a:ocr`. None at all means every case."""
    known = [*CASES, *(f"{part}:{case}" for part, cases in CASES.items() for case in cases)]
    if unknown := [name for name in names if name not in known]:
        raise UserError(
            f"There is no case `{unknown[0]}`.{did_you_mean(unknown[0], known)} Choose from {' '.join(known)}."
        )
    chosen = {
        part: {case: one for case, one in cases.items() if not names or part in names or f"{part}:{case}" in names}
        for part, cases in CASES.items()
    }
    return {part: cases for part, cases in chosen.items() if cases}
