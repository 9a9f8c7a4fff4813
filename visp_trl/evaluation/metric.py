"""The report's metrics as an `evaluate` module. Use the class, or `evaluate.load` on this file; both work offline."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate

from visp_trl.errors import UserError
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.scorers import Scorers
from visp_trl.runtime import default_device
from visp_trl.scoring.dip import DIPReward
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import ReportSettings

_NEED_A_TARGET = ("target_words", "target_relevance", "prompt_copying")


class SarcasmMetrics(evaluate.Metric):
    """`compute(predictions, references)` gives the metrics by name, and `missing`.

    Optional: `targets` and `images` (one for each prediction), `detector`, `judge`, `sentence_model`,
    `incongruity_model` and `skip_metrics`.
    """

    def _info(self) -> Any:
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(
        self,
        predictions: Sequence[str],
        references: Sequence[str],
        targets: Sequence[str] | None = None,
        images: Sequence[Any] | None = None,
        detector: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        if any(given is not None and len(given) != len(references) for given in (targets, images)):
            raise UserError("`targets` and `images` need one entry for each prediction.")
        if detector and images is None:
            raise UserError("The detector needs `images`.")
        settings, device = validated(ReportSettings, options, prefix=""), default_device()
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
        return values | variety(predictions) | {"missing": missing}
