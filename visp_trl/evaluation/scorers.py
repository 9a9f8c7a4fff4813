"""All the metrics of a report, behind one call. One that cannot run is listed as missing, with the fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import compress

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from visp_trl.data.rows import Row, column, having, images_of
from visp_trl.data.task import Metric, Task, load_task
from visp_trl.errors import UserError
from visp_trl.evaluation import cheating, overlap
from visp_trl.evaluation.meteor import MeteorScorer
from visp_trl.evaluation.reward_metrics import RewardMetrics
from visp_trl.evaluation.statistics import MetricStats, mean, mean_of_known
from visp_trl.models.embedders import ImageTextEmbedder
from visp_trl.models.pretrained import loading, locate, public_name
from visp_trl.scoring.builtin.classifier import ToxicityClassifier
from visp_trl.scoring.loading import Judge, load_judge
from visp_trl.scoring.registry import REWARDS, reward_class
from visp_trl.scoring.reward import ModelReward
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import ReportSettings

Scorer = Callable[[Sequence[str]], dict[str, MetricStats]]
"""Takes one completion for each row, and returns one or more metrics by key."""

NEED_A_REFERENCE = {*overlap.IMPLEMENTATIONS, "meteor", "sent_bert"}

_MAX_UNKNOWN_SHARE = 0.25
_MODEL_SETTINGS = {"sent_bert": "sentence_model", "incongruity": "incongruity_model", "toxicity": "toxicity_model"}


@dataclass
class Scorers:
    """Loads each metric's model once, to score any number of systems on the same rows.

    Args:
        rows: The examples to score on.
        training: The training examples, which completions may have copied.
        settings: Which models the metrics use, and which metrics to skip.
        detector: A reward model that the task may use as a metric.
        device: Where the models run.
        precision: "no", "bf16" or "fp16".
        task: Adds its metrics.
        completions: A model must be able to read the references, or these where there are none.
        rewards: Each becomes a metric. Where one checks an answer, a slow metric runs only if its model is named.

    Attributes:
        implementations: By metric, how it is computed.
        missing: By metric, why it cannot run, and the fix.
    """

    rows: Sequence[Row]
    training: Sequence[Row]
    settings: ReportSettings
    detector: ModelReward | None
    device: torch.device
    precision: str
    task: Task = field(default_factory=load_task)
    completions: Sequence[str] = ()
    rewards: RewardMetrics | None = None

    def __post_init__(self) -> None:
        self.implementations = overlap.IMPLEMENTATIONS | cheating.IMPLEMENTATIONS
        self.missing: dict[str, str] = {}
        self._references = list(filter(None, column(self.rows, "text")))
        self._must_read = self._references or self.completions
        self._scorers: list[Scorer] = []

        if self.rewards:
            self._scorers.append(partial(self.rewards, self.rows))
        if self._references:
            self._scorers.append(self._where_referenced(partial(overlap.overlap_metrics, references=self._references)))
        if judge_name := self.settings.judge:
            judge = load_judge(judge_name, self.settings.reward_options, self.device, self.precision)
            implementation = judge.describe(self.task.judged_quality)
            self._try("judge", lambda: (self._judged_by(judge), implementation), " Choose another --judge.")
        elif not self._checks_answers:
            self.missing["judge"] = self.task.no_judge_advice
        of_task = self.task.metrics(self.rows, [self.detector] if self.detector else [])
        for name, metric in {**of_task, **self.task.copying_metrics(self.training)}.items():
            self._add_task_metric(name, metric)
        if self._references:
            self._try("meteor", self._meteor)
        if self._references or having(self.rows, "target").any():
            self._try("sent_bert", self._sent_bert, " Or choose another --sentence_model.")
        advice = " Or choose another --incongruity_model, such as google/siglip-base-patch16-224."
        if any(map(images_of, self.rows)):
            self._try("incongruity", self._incongruity, advice)
        self._try("toxicity", self._toxicity, " Or choose another --toxicity_model.")
        self._scorers.append(cheating.CopyScorer(self.rows, self.training))

    def __call__(self, texts: Sequence[str]) -> dict[str, MetricStats]:
        """Every metric that can run, by key, for one completion to each row."""
        return {name: stats for scorer in self._scorers for name, stats in scorer(texts).items()}

    @property
    def _checks_answers(self) -> bool:
        return bool(self.rewards and self.rewards.answer_columns)

    def _is_named(self, metric: str) -> bool:
        """Whether the settings name another model for the metric than the default one."""
        setting = _MODEL_SETTINGS.get(metric, metric)
        return getattr(self.settings, setting, None) != getattr(ReportSettings(), setting, None)

    def _judged_by(self, judge: Judge) -> Scorer:
        self._check_readable(judge.tokenizer)

        def score(texts: Sequence[str]) -> dict[str, MetricStats]:
            scores = judge.on_rows(self.rows, texts)
            unparsed = {"judge_unparsed": mean([score is None for score in scores])} if judge.always_applies else {}
            return {"judge": mean_of_known(scores)} | unparsed

        return score

    def _add_task_metric(self, name: str, metric: Metric | str) -> None:
        if isinstance(metric, str):
            self.missing[name] = metric
        else:
            self._scorers.append(lambda texts: {name: mean(metric.score(texts))})
            self.implementations[name] = metric.description

    def _try(self, name: str, load: Callable[[], tuple[Scorer, str]], advice: str = "") -> None:
        """Add the scorer and the implementation that `load` gives, or list the metric as skipped or unable to load."""
        if self._checks_answers and not self._is_named(name):
            return
        if name in self.settings.skip_metrics:
            self.missing[name] = "Remove it from --skip_metrics."
            return
        try:
            scorer, self.implementations[name] = load()
            self._scorers.append(scorer)
        except UserError as error:
            self.missing[name] = f"{error}{advice}"

    def _meteor(self) -> tuple[Scorer, str]:
        return self._where_referenced(MeteorScorer(self._references)), MeteorScorer.implementation

    def _sent_bert(self) -> tuple[Scorer, str]:
        """The cosine of a completion's sentence vector to the reference's, and to the target's."""
        if not find_spec("sentence_transformers"):
            raise UserError('It needs sentence-transformers. In the visp-trl checkout, run: pip install ".[metrics]".')
        from sentence_transformers import SentenceTransformer

        with loading(name := self.settings.sentence_model):
            model = SentenceTransformer(locate(name), device=str(self.device), model_kwargs={"dtype": torch.float32})
        embed = partial(model.encode, normalize_embeddings=True, show_progress_bar=False)
        compared = {
            key: (embed(column(self.rows, source)), scale, covered)
            for key, source, scale in (("sent_bert", "text", 100), ("target_relevance", "target", 1))
            if (covered := having(self.rows, source)).any()
        }
        self._check_readable(model.tokenizer)

        def score(texts: Sequence[str]) -> dict[str, MetricStats]:
            embedded = embed(list(texts))
            return {
                key: mean((embedded * vectors).sum(1), scale).only(covered)
                for key, (vectors, scale, covered) in compared.items()
            }

        return score, f"cosine to the reference by {public_name(name)}; target_relevance is that to the target"

    def _incongruity(self) -> tuple[Scorer, str]:
        embedder = ImageTextEmbedder(self.settings.incongruity_model, self.device, self.precision)
        has_image = np.array([bool(images_of(row)) for row in self.rows])
        images = embedder.images([images_of(row)[0] for row in compress(self.rows, has_image)])
        self._check_readable(embedder.tokenizer)

        def score(texts: Sequence[str]) -> dict[str, MetricStats]:
            cosines = (images * embedder.texts(list(compress(texts, has_image)))).sum(1)
            return {"incongruity": mean((1 - cosines).tolist()).spread(has_image)}

        return score, f"1 - image-text cosine by {public_name(self.settings.incongruity_model)}"

    def _toxicity(self) -> tuple[Scorer, str]:
        name = self.settings.toxicity_model
        classifier = ToxicityClassifier(name, self.device, self.precision)
        self._check_readable(classifier.tokenizer)
        implementation = f"mean probability of toxicity by {public_name(name)}"
        return lambda texts: {"toxicity": mean_of_known(classifier.on_rows(self.rows, texts))}, implementation

    def _where_referenced(self, scorer: Scorer) -> Scorer:
        has_reference = having(self.rows, "text")
        return lambda texts: {
            name: stats.spread(has_reference) for name, stats in scorer(list(compress(texts, has_reference))).items()
        }

    def _check_readable(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """To a model that lacks their script, all texts are the same row of unknown tokens, and score alike."""
        unknown = getattr(tokenizer, "unk_token_id", None)
        if tokenizer is None or unknown is None or not self._must_read:
            return
        encoded = tokenizer(list(self._must_read), add_special_tokens=False, verbose=False)["input_ids"]
        tokens = [token for ids in encoded for token in ids]
        if (share := tokens.count(unknown) / max(len(tokens), 1)) > _MAX_UNKNOWN_SHARE:
            raise UserError(f"Its model cannot read these completions: {share:.0%} of their tokens are unknown to it.")


def load_detector(name: str, device: torch.device, precision: str, *, cache_images: bool = True) -> ModelReward:
    """The reward model in the folder or Hub repository that `--detector` names."""
    kind = next(kind for kind in map(reward_class, REWARDS) if kind.is_detector)
    assert issubclass(kind, ModelReward)
    detector = kind.load(name, kind.options_class(), device, precision)
    if cache_images:
        detector.cache_images()
    return detector


def detector_in(*mixes: WeightedSum | None) -> ModelReward | None:
    """The first of these rewards that can serve as the detector."""
    rewards = (term.function for mix in mixes if mix for term in mix.rewards)
    return next((model for model in rewards if isinstance(model, ModelReward) and model.is_detector), None)
