"""An ablation's cases, as changes to a run's settings: the six parts of the paper's Table 3, or a user's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.loading import algorithm_defaults, flat_fields, flatten, load_settings, read_yaml
from visp_trl.settings.schema import PARTS, InferenceSettings, PolicySettings

Changes = dict[str, Any]
Cases = Mapping[str, Mapping[str, Changes]]

CHANGE_INFERENCE = {*InferenceSettings.model_fields, "ranker"}
CHANGE_RL_STAGE = {"reward", "algorithm", "aux_loss", *(name for name in flat_fields() if name.startswith("ppo_"))}
# The rest would give a case other examples, another detector or other metrics than the case it is compared with.
_CHANGEABLE = {
    *CHANGE_INFERENCE,
    *CHANGE_RL_STAGE,
    *PolicySettings.model_fields,
    *(name for name in flat_fields() if name.startswith("sft_")),
} - {"sft_model", "task", *(f"{part}_extractor" for part in PARTS)}

# With no loss on the candidates, drawing five would change nothing but the time.
_CE = {"ppo_ce_weight": 1.0, "ppo_weight": 0.0, "ppo_contrastive_weight": 0.0, "ppo_k": 1, "k": 1}
_PROMPTS = ("ocr", "objects", "caption", "ocr+objects", "ocr+caption", "ocr+caption+objects")

# Each case is compared with the first of its part.
TABLE_3: Cases = {
    "a": {"nothing": _CE | {"prompt_parts": []}} | {name: _CE | {"prompt_parts": name.split("+")} for name in _PROMPTS},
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


def choose_cases(names: Sequence[str], file: Path | None = None) -> Cases:
    """Pick cases by name: a part, such as `b`, or one case, such as `a:ocr`. No name at all means every case."""
    parts = _read_cases(file) if file else TABLE_3
    known = [*parts, *(f"{part}:{case}" for part, cases in parts.items() for case in cases)]
    if unknown := [name for name in names if name not in known]:
        raise UserError(
            f"There is no case `{unknown[0]}`.{did_you_mean(unknown[0], known)} Choose from {' '.join(known)}."
        )
    chosen: dict[str, dict[str, Changes]] = {}
    for part, cases in parts.items():
        for case, changes in cases.items():
            if not names or part in names or f"{part}:{case}" in names:
                chosen.setdefault(part, {})[case] = changes
    return chosen


def _read_cases(file: Path) -> Cases:
    if not file.is_file():
        raise UserError(f"--cases_file {file} is not a file.")
    parts = read_yaml(file)
    if not (parts and isinstance(parts, dict) and all(cases and isinstance(cases, dict) for cases in parts.values())):
        raise UserError(f"{file} must hold parts, each with its cases, as in `speed: {{fast: {{ppo_k: 2}}}}`.")
    return {
        str(part): {str(case): _checked(changes, f"{file}, {part}:{case}") for case, changes in cases.items()}
        for part, cases in parts.items()
    }


def _checked(changes: Any, place: str) -> Changes:
    if not isinstance(changes, dict | None):
        raise UserError(f"{place}: a case is settings, as in `{{ppo_k: 2}}`, or `{{}}` for none.")
    changes = {str(name): value for name, value in (changes or {}).items()}
    if shared := [name for name in changes if name in flat_fields() and name not in _CHANGEABLE]:
        raise UserError(f"{place}: all cases share `{shared[0]}`. Give it as a flag.")
    try:
        values = flatten(load_settings(None, **changes))
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    return algorithm_defaults(changes.get("algorithm")) | {name: values[name] for name in changes}
