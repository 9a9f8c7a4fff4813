"""The report's metrics as an `evaluate` module. Use the class, or `evaluate.load` on this file; both work offline."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import torch

from visp_trl.data.images import ImageLike
from visp_trl.data.tables.cells import plain_spaces, whole_characters
from visp_trl.errors import UserError, first_line
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.glossary import why_undefined
from visp_trl.evaluation.scorers import Scorers, load_detector
from visp_trl.evaluation.statistics import defined
from visp_trl.runtime import default_device
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import ReportSettings


class SarcasmMetrics(evaluate.Metric):
    """Scores completions with a report's metrics. Give the arguments to `compute`.

    Args:
        predictions: The completions.
        references: One reference completion for each.
        targets: One target for each, for the metrics that need one.
        images: One image for each, for `incongruity` and the detector.
        detector: The folder or Hub id of a trained DIP, for `dip`.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        **options: `judge`, `sentence_model`, `incongruity_model` and `skip_metrics`, as `visp evaluate` takes them.

    Returns:
        The metrics by key, and under `missing` why each of the others has no value.
    """

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **options: Any) -> None:
        """Add predictions and references, for a later `compute`."""
        predictions, references = list(map(_cleaned, predictions)), list(map(_cleaned, references))
        super().add_batch(predictions=predictions, references=references, **options)

    def add(self, *, prediction: str | None = None, reference: str | None = None, **options: Any) -> None:
        """Add one prediction and its reference."""
        super().add(prediction=_cleaned(prediction), reference=_cleaned(reference), **options)

    def _compute(
        self,
        predictions: Sequence[str],
        references: Sequence[str],
        targets: Sequence[str] | None = None,
        images: Sequence[ImageLike] | None = None,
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
            {"text": text, "target": targets[index] if targets else "", "image": images[index] if images else None}
            for index, text in enumerate(references)
        ]
        model = load_detector(detector, device, "no", cache_images=False) if detector else None
        scorers = Scorers(rows, [], settings, model, device, "no")
        values = {name: stats.value() for name, stats in scorers(predictions).items()} | variety(predictions)
        missing = scorers.missing | ({"incongruity": "Pass `images`."} if images is None else {})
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
