"""The report's metrics as an `evaluate` module. Use the class, or `evaluate.load` on this file; both work offline."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import torch

from visp_trl.data.tables.cells import plain_spaces, whole_characters
from visp_trl.errors import UserError, first_line
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.scorers import Scorers
from visp_trl.evaluation.statistics import defined
from visp_trl.evaluation.undefined import why_undefined
from visp_trl.runtime import default_device
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import ReportSettings

_NEED_A_TARGET = ("target_words", "target_relevance", "prompt_copying")


class SarcasmMetrics(evaluate.Metric):
    """`compute(predictions, references)` gives the metrics by name, and `missing`.

    Optional: `targets` and `images` (one for each prediction), `detector`, `judge`, `sentence_model`,
    `incongruity_model`, `skip_metrics` and `device` (such as "cpu" or "cuda:1"; by default a GPU if there is one).
    """

    def _info(self) -> Any:
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **options: Any) -> None:
        """Add predictions and references, for a later `compute`."""
        super().add_batch(
            predictions=[_cleaned(text) for text in predictions],
            references=[_cleaned(text) for text in references],
            **options,
        )

    def add(self, *, prediction: Any = None, reference: Any = None, **options: Any) -> None:
        """Add one prediction and its reference."""
        super().add(prediction=_cleaned(prediction), reference=_cleaned(reference), **options)

    def _compute(
        self,
        predictions: Sequence[str],
        references: Sequence[str],
        targets: Sequence[str] | None = None,
        images: Sequence[Any] | None = None,
        detector: str | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        if any(given is not None and len(given) != len(references) for given in (targets, images)):
            raise UserError("`targets` and `images` need one entry for each prediction.")
        if detector and images is None:
            raise UserError("The detector needs `images`.")
        settings, device = validated(ReportSettings, options, prefix=""), _usable_device(device)
        if images is None:
            settings.skip_metrics = [*settings.skip_metrics, "incongruity"]
        rows = [
            {"text": text, "target": targets[at] if targets else "", "image": images[at] if images else None}
            for at, text in enumerate(references)
        ]
        dip = DIPReward.from_pretrained(detector, device, "no") if detector else None
        scorers = Scorers(rows, [], settings, dip, device, "no")
        values = {
            name: one.value() for name, one in scorers(predictions).items() if targets or name not in _NEED_A_TARGET
        }
        missing = scorers.missing | ({"incongruity": "Pass `images`."} if images is None else {})
        values |= variety(predictions)
        return defined(values) | {"missing": missing | why_undefined(values)}


def _cleaned(text: object) -> str:
    if not isinstance(text, str):  # `evaluate` would score the way that Python prints it
        raise UserError(f"Each prediction and each reference must be one text, not {text!r:.60}.")
    return plain_spaces(whole_characters(text))


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return default_device() if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the kind of device
        raise UserError(f'The device `{name}` cannot be used: {first_line(error)}. Pass device="cpu".') from None
