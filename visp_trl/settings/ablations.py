"""A study's cases, as changes to a run's settings: the six parts of the paper's Table 3, or a user's own."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.loading import algorithm_defaults, flat_fields, flatten, read_yaml
from visp_trl.settings.recipe_options import load_with_options
from visp_trl.settings.schema import PARTS, InferenceSettings, LoRASettings, PolicySettings

Changes = dict[str, Any]
Cases = Mapping[str, Mapping[str, Changes]]

GRID = "grid"
"""In a part, this entry stands for a case for each combination of its values."""
_LARGEST_GRID = 256

CHANGE_INFERENCE = {*InferenceSettings.model_fields, "ranker"}
CHANGE_RL_STAGE = {"reward", "algorithm", "aux_loss", *(name for name in flat_fields() if name.startswith("ppo_"))}
# The rest would give a case other examples, another detector or other metrics than the case it is compared with.
_CHANGEABLE = {
    *CHANGE_INFERENCE,
    *CHANGE_RL_STAGE,
    *PolicySettings.model_fields,
    *LoRASettings.model_fields,
    *(name for name in flat_fields() if name.startswith("sft_")),
} - {"sft_model", "task", "completion_template", *(f"{part}_extractor" for part in PARTS)}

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


def choose_cases(
    names: Sequence[str], file: Path | None = None, options: type | None = None, given: Changes | None = None
) -> Cases:
    """Pick cases by name: a part, such as `b`, or one case, such as `a:ocr`. No name at all means every case.

    Args:
        names: What `--cases` gave.
        file: The user's own parts, in place of the paper's.
        options: The dataclass of the recipe's flags, which a case may change too.
        given: The values that the command gave those flags.
    """
    parts = _read_cases(file, options, given or {}) if file else TABLE_3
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


def _read_cases(file: Path, options: type | None, given: Changes) -> Cases:
    if not file.is_file():
        raise UserError(f"--cases_file {file} is not a file.")
    parts = read_yaml(file)
    if not (parts and isinstance(parts, dict) and all(cases and isinstance(cases, dict) for cases in parts.values())):
        raise UserError(f"{file} must hold parts, each with its cases, as in `speed: {{fast: {{ppo_k: 2}}}}`.")
    checked: dict[str, dict[str, Changes]] = {part: {} for part in parts}
    for part, entries in parts.items():
        for entry, value in entries.items():
            try:
                for name, changes in _grid(value) if entry == GRID else [(entry, value)]:
                    if name in checked[part]:
                        raise UserError(f"the case `{name}` is there twice. Keep one.")
                    checked[part][name] = _checked(changes, options, given)
            except UserError as error:
                raise UserError(f"{file}, {part}:{entry}: {error}") from None
    return checked


def _grid(axes: Any) -> Iterator[tuple[str, Changes]]:
    """Every combination of the listed values, named by those that vary. A value that is no list is the same in all."""
    if not (axes and isinstance(axes, dict)) or [] in axes.values():
        raise UserError("a grid lists the values of each setting, as in `{ppo_k: [2, 4], ppo_kl_coef: [0, 0.1]}`.")
    values = {name: axis if isinstance(axis, list) else [axis] for name, axis in axes.items()}
    if (size := math.prod(map(len, values.values()))) > _LARGEST_GRID:
        raise UserError(f"it has {size:,} cases, and a grid may have {_LARGEST_GRID}. List fewer values.")
    varying = [name for name in values if len(values[name]) > 1] or list(values)
    for combination in itertools.product(*values.values()):
        changes = dict(zip(values, combination, strict=True))
        yield ",".join(f"{name}={as_word(changes[name])}" for name in varying), changes


def as_word(value: Any) -> Any:
    """A setting's value as it stands in the name of a case or of a run."""
    return "+".join(map(str, value)) or "none" if isinstance(value, list) else value


def _checked(changes: Any, options: type | None, given: Changes) -> Changes:
    if not isinstance(changes, dict | None):
        raise UserError("a case is settings, as in `{ppo_k: 2}`, or `{}` for none.")
    changes = {str(name): value for name, value in (changes or {}).items()}
    if shared := [name for name in changes if name in flat_fields() and name not in _CHANGEABLE]:
        raise UserError(f"all cases share `{shared[0]}`. Give it as a flag.")
    values = flatten(load_with_options(None, options, **given | changes)[0])
    return algorithm_defaults(changes.get("algorithm")) | {name: values[name] for name in changes}
