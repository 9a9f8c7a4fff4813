"""What a run takes from the package's written sets: comments for SFT, and ratings for `reader`."""

from collections.abc import Sequence

from visp_trl.data.rows import Row
from visp_trl.data.task import brings_rows
from visp_trl.errors import UserError
from visp_trl.pipeline.task import NAME_A_REWARD
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.sarcasm import synthetic
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.schema import Settings


def rated_prompts(rows: Sequence[Row], settings: Settings) -> list[Row]:
    """None, unless `reader` is a reward or a ranker."""
    specs = [parse_spec(spec) for spec in settings.reward + settings.ranker]
    if not any(spec.trained_as == "reader" for spec in specs):
        return []
    if settings.written_set == "none":
        raise UserError(
            f"`reader` is learnt from the ratings of a --written_set, for the default prompt. {NAME_A_REWARD}"
        )
    if any(spec.trained_as == "dip" for spec in specs):
        raise UserError(
            "A run trains `dip` or `reader`, not both. Train DIP with `visp train-dip`, and give its folder."
        )
    return synthetic.rated_prompts(settings.written_set, rows)


def check_policy_suits(processor: PolicyProcessor, settings: Settings, learns_reader: bool) -> None:
    if (learns_reader or brings_rows(settings)) and not processor.reads_descriptions:
        raise UserError("`reader` and the described scenes need a vision-language model. Give a --policy_model.")
