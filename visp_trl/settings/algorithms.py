"""The RL algorithms that `--algorithm` offers, as their own files declare them.

Each file of `trainers/algorithms/` has one `ALGORITHM = Algorithm(...)`. Those files import torch, which `--help`
cannot wait for, so the declaration is read from the source, as setuptools reads a `__version__`. It holds literals.
"""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

_FOLDER = Path(__file__).parent.parent / "trainers" / "algorithms"
GAE_SETTINGS = ("gamma", "gae_lambda", "value_coef", "value_clip_range")
_ESTIMATOR_SETTINGS = ("estimator", "best_only", "whiten_advantages", *GAE_SETTINGS)
_PLAIN_DEFAULTS = {"num_passes": 1, "ramp": 0.0, "reference_momentum": 1.0, "ce_weight": 0.0, "contrastive_weight": 0.0}


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """What the rest of the package needs to know of an RL algorithm. Its name is that of its file.

    Args:
        title: Its name in messages and reports.
        plain: Whether it goes by default without ViSP's additions: a second pass, the ramp, the moving reference
            policy, and the cross-entropy and contrastive terms.
        defaults: Any further `--ppo_` settings, without that prefix, for which it has other defaults than `RLSettings`.
        uses_estimator: Whether it reads `estimator`, `best_only`, `whiten_advantages` and GAE's settings.
        ignores: Any further settings that have no effect on it. A user who gives one is told so.
        needs_group: Whether it compares a prompt's completions with each other, and so needs k > 1.
        takes_pairs: Whether a table's `chosen` and `rejected` can take the place of samples and a reward.
        value_head: When the policy gets one. `with_gae` is under `--ppo_estimator gae`.
        order: Its place in `--help`. The first algorithm is the default.
    """

    title: str
    plain: bool = False
    defaults: dict[str, object] = field(default_factory=dict)
    uses_estimator: bool = False
    ignores: tuple[str, ...] = ()
    needs_group: bool = False
    takes_pairs: bool = False
    value_head: Literal["never", "with_gae", "always"] = "never"
    order: int = 100

    @property
    def all_defaults(self) -> dict[str, object]:
        return {**_PLAIN_DEFAULTS, **self.defaults} if self.plain else self.defaults

    @property
    def all_ignored(self) -> tuple[str, ...]:
        return self.ignores if self.uses_estimator else (*_ESTIMATOR_SETTINGS, *self.ignores)

    def needs_value_head(self, estimator: str) -> bool:
        return self.value_head == "always" or (self.value_head == "with_gae" and estimator == "gae")


def _declared_in(path: Path) -> Algorithm:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign(targets=[ast.Name("ALGORITHM")], value=ast.Call(keywords=keywords)):
                try:
                    return Algorithm(**{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords})
                except (TypeError, ValueError) as error:
                    raise ImportError(f"{path}: `Algorithm` takes its own fields, as literals ({error}).") from None
    raise ImportError(f"{path} lacks `ALGORITHM = Algorithm(...)`. A helper's file name must start with `_`.")


_declared = {path.stem: _declared_in(path) for path in sorted(_FOLDER.glob("[a-z]*.py"))}
ALGORITHMS = dict(sorted(_declared.items(), key=lambda item: item[1].order))
DEFAULT_ALGORITHM = next(iter(ALGORITHMS))


def defaults_of(name: object) -> dict[str, object]:
    """An algorithm's own defaults. A name that is wrong has none, and is left for validation to refuse."""
    return ALGORITHMS[str(name)].all_defaults if str(name) in ALGORITHMS else {}
