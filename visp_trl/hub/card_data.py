"""What a card says of the data that a policy learnt from. It counts examples, and quotes none."""

from collections.abc import Iterator, Sequence

from visp_trl.data.examples import PAIR
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.task import DEFAULT_TASK, load_task
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.schema import Settings

DEMO_SET = "the synthetic demo set: model-written comments on pictures drawn by code"


def training_data(settings: Settings, training: Sequence[Row]) -> str:
    """The card's paragraph on the data. It goes by the rows, as bundled data that the settings name may not fit."""
    return " ".join(_sentences(settings, list(training)))


def _sentences(settings: Settings, training: list[Row]) -> Iterator[str]:
    has_sft = not (settings.sft.skipped or settings.sft_model)
    if settings.sft_model:
        yield "It started from a policy that was trained earlier, whose data this card does not describe."
    from_table = [row for row in training if row.get(OTHER_TEXTS) is None]
    if bundled := len(training) - len(from_table):
        source = load_task(settings.task or DEFAULT_TASK).bundled_data[settings.written_set]
        yield f"It was trained on {bundled} posts of {source.description}."
    if from_table and settings.data is None:
        yield f"It was trained on {len(from_table)} posts of {DEMO_SET}."
    elif from_table:
        yield f"It was trained on {len(from_table)} posts of its maker's table, which is not part of this model."
    if not has_sft and (settings.ppo.skipped or not settings.ppo.ce_weight):
        yield "This run taught it no reference comment."
    elif settings.data and any(row.get("text") for row in from_table):
        yield "It learnt that table's own comments."
    if settings.rl_algorithm.takes_pairs and not settings.ppo.skipped and any(row.get(PAIR[0]) for row in from_table):
        yield "It learnt that table's pairs of a chosen and a rejected comment."
    if settings.extra_text and has_sft:
        yield "It also learnt further texts of its maker's, each on a borrowed picture."
    if any(parse_spec(spec).trained_as == "reader" for spec in settings.reward + settings.ranker):
        yield "Its `reader` reward was learnt from model-labelled ratings that come with visp-trl."
