"""The typed report: what `report.json` holds.

A field that was never set is left out of the file, so a report on prediction files has none of a model's or a run's
keys. The keys keep the spelling of the first release: a post is an example, and a floor a trivial baseline.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from visp_trl.data.leaks.left_out import LeftOut
from visp_trl.data.task import DEFAULT_TASK, HIGHER, LOWER, NEITHER, Task, Term, load_task
from visp_trl.evaluation.baselines import BASELINES
from visp_trl.evaluation.glossary import glossary, headline_metrics, task_metrics
from visp_trl.evaluation.reward_metrics import REWARD_PREFIX
from visp_trl.evaluation.statistics import Difference, Interval, RewardLead, Values
from visp_trl.storage import write_json

REPORT_JSON, REPORT_PAGE = "report.json", "report.html"
REFERENCES = "references"
"""The reference completions, scored as a system."""
SHUFFLED = "shuffled images"
"""The system of a model's completions when each example has another's image."""
BASE, SFT, STARTING = "base model", "SFT", "starting model"
"""The systems of a run's earlier stages. The last is that of `--sft_model`."""

Topic = Literal["purpose", "floor", "system", "second stage", "reward", "picture", "variety", "evidence"]
Tone = Literal["good", "bad", "mixed", "unclear", "note"]
StageResults = dict[str, dict[str, Any]]
"""The result file of each finished stage, by the name of its folder."""


class Finding(BaseModel):
    """One sentence of the verdict, and the figures that it rests on."""

    about: Topic
    tone: Tone
    claim: str
    figures: str


class Coverage(BaseModel):
    """How many examples have a reference completion, and how many a target."""

    reference: int
    target: int


class Subset(BaseModel):
    """Every system's metrics on one kind of example, and how many such examples there are."""

    posts: int
    systems: dict[str, Values]


class Group(Subset):
    """The examples that share a value of a `--report_by` column, with the fields that `Scores` has for all."""

    intervals: dict[str, dict[str, Interval]]
    differences: dict[str, dict[str, Difference]]


class RewardUsed(BaseModel):
    """A reward that serves as a metric."""

    checks: list[str]
    """The held-out columns that it reads."""
    weight: float
    posts: int
    """How many of the subject's completions it applies to."""


class Answers(BaseModel):
    """The task's own measure: the rewards by which the systems are compared."""

    scores: dict[str, Values]
    """Each reward's mean, by system and then by the reward's name."""
    rewards: dict[str, RewardUsed]
    """By name. The first leads the verdict and the gallery."""
    stages: list[str]
    """The systems of one run, in the order of training. The subject is the last."""
    gains: dict[str, dict[str, Difference]]
    """Each of those minus the one before it, by system and metric."""

    @property
    def metrics(self) -> list[str]:
        return [REWARD_PREFIX + name for name in self.rewards]

    @property
    def columns(self) -> list[str]:
        """The columns that hold the answer."""
        return list(dict.fromkeys(name for reward in self.rewards.values() for name in reward.checks))


class DecodingUsed(BaseModel):
    """How the completions were generated. The fields are those of `Decoding`."""

    method: str
    k: int
    temperature: float = 1.0
    top_k: int = 0
    length: str = "any"
    strength: str = "any"

    def describe(self) -> str:
        if self.method == "greedy":
            return "greedy decoding"
        sampling = f"sampling at temperature {self.temperature:g}" + f" and top-k {self.top_k}" * bool(self.top_k)
        return ("beam search" if self.method == "beam" else sampling) + f", best of {self.k}" * (self.k > 1)


class RewardLeads(BaseModel):
    """How much more reward the model's unranked completions earn than others do."""

    is_training_reward: bool
    """Otherwise it is the ranker."""
    over_fixed: RewardLead | None = None
    over_shuffled: RewardLead | None = None
    gain: RewardLead | None = None
    """Over the policy before the RL stage."""


class StageEffect(BaseModel):
    """What the RL stage called `name` did to each metric of one unranked sample: after minus before."""

    name: str
    differences: dict[str, Difference]


class Withheld(BaseModel):
    """What the toxicity filter removed: `comments` of the `written` completions, and `quotes` of other texts."""

    comments: int
    written: int
    quotes: int


class RunCost(BaseModel):
    """The time and memory that the run's last process took."""

    seconds: int
    peak_memory_gb: float | None


class Metadata(BaseModel):
    """What is known of the model behind the completions. Prediction files have none of it."""

    policy: str | None = None
    """The model, in words."""
    decoding: DecodingUsed | None = None
    prompt_template: str | None = None
    changed_by_shuffling: float | None = None
    """The share of examples whose candidates change with the image."""
    reward: RewardLeads | None = None
    rewarded_by: list[str] = []
    """The names of the rewards that trained the model, or else of those that rank its completions."""
    synthetic: bool = False
    """Whether the examples are the demo set's."""

    # Of a training run.
    algorithm: str | None = None
    single_samples: dict[str, Values] = {}
    """The metrics of one unranked sample for each example, under `before PPO` and `after PPO` or the like."""
    examples: list[dict[str, str]] = []
    """A few completions to print, each under its label."""
    stages: StageResults = {}

    # Of `visp baselines`.
    training: dict[str, Any] | None = None
    """The settings of the fine-tuning."""
    max_prompt_length: int | None = None


class Scores(BaseModel):
    """The metrics of every system on the same examples. A system is a named set of completions."""

    posts: int
    posts_with: Coverage
    subject: str
    """The system that the report is about."""
    metrics: Values
    """The subject's."""
    floors: dict[str, Values]
    systems: dict[str, Values]
    references: Values
    intervals: dict[str, dict[str, Interval]]
    """By system and metric."""
    differences: dict[str, dict[str, Difference]]
    """The subject minus each other system, by system and metric."""
    subsets: dict[str, Subset]
    by_column: dict[str, dict[str, Group]] = {}
    """By each column of `--report_by`, and then by its value."""
    answers: Answers | None = None
    """Given where a reward checks a held-out answer, or files are compared by a reward."""
    warnings: dict[str, list[str]]
    """By system: signs that its scores mislead."""
    implementations: dict[str, str]
    """By metric: how it is computed."""
    missing: dict[str, str]
    """By metric: why it has no value, and the fix."""
    left_out_of_dip: int
    """How many examples the detector's metric skips, since it was trained on them."""

    @property
    def all_values(self) -> dict[str, Values]:
        """The metrics of the systems, the trivial baselines and the reference completions, by name."""
        return self.systems | self.floors | ({REFERENCES: self.references} if self.references else {})


class Report(Metadata, Scores):
    """An evaluation's scores and metadata, with the verdict and all that qualifies it."""

    format_version: int
    visp_trl_version: str | None = None
    split: str
    seed: int
    sarcasm: bool
    """Whether the task is the default one."""
    task_name: str | None = None
    """Given only where the task is neither that nor the plain `Task`."""
    left_out: LeftOut
    drawn_from: int | None
    """How many examples there were, if `report_posts` chose among them."""
    described: int = 0
    """How many examples have a description in place of an image."""
    not_independent: dict[str, str]
    """By metric: why it is no evidence of quality."""
    unchecked: list[str]
    """Sentences on the models that have no record of their training data."""
    baseline_texts: dict[str, str] = {}
    """The completion of each trivial baseline that copies one from the training data for every example."""
    second_stage: StageEffect | None = None
    verdict: list[Finding] = []
    withheld: Withheld | None = None

    # A training run keeps its report for as long as the first two stay the same.
    settings: dict[str, Any] | None = None
    made_with: str | None = None
    """A hash of the weights and rewards."""
    run: RunCost | None = None

    @property
    def task(self) -> Task:
        """The task that the completions were scored for."""
        return load_task(self.task_name or (DEFAULT_TASK if self.sarcasm else Task.name))

    @property
    def terms(self) -> dict[str, Term]:
        """The glossary. A task's metric that has no entry goes by its key."""
        terms = {}
        for name, reward in (self.answers.rewards if self.answers else {}).items():
            meaning = "The mean of this reward" + (
                f", which checks {', '.join(reward.checks)}." if reward.checks else "."
            )
            terms[REWARD_PREFIX + name] = Term(name, meaning, LOWER if reward.weight < 0 else HIGHER)
        terms |= glossary(self.task)
        unlisted = [metric for metric in [*self.metrics, *self.missing] if metric not in terms]
        return terms | {metric: Term(metric, "", NEITHER) for metric in unlisted}

    @property
    def headline(self) -> list[str]:
        """The metrics by which systems are compared. None has a model that is also a reward or the ranker."""
        usable = {metric for values in self.all_values.values() for metric in values} - self.not_independent.keys()
        keys = (
            [*self.answers.metrics, *task_metrics(self.task), "judge"] if self.answers else headline_metrics(self.task)
        )
        return [metric for metric in keys if metric in usable]

    @property
    def compared(self) -> list[str]:
        """The systems that a table of the headline metrics has, in its order."""
        stages = self.answers.stages if self.answers else []
        return list(dict.fromkeys([*stages, *self.systems, *self.floors]))

    def label(self, system: str) -> str:
        """What a table calls a system. Beside its earlier stages, a run's model goes by its last."""
        if system in self.floors:
            return f"baseline: {system}"
        if system == self.subject and self.answers and self.answers.gains:
            return self.algorithm or SFT
        return f"{self.label(self.subject)}, {SHUFFLED}" if system == SHUFFLED else system

    def describe_baseline(self, name: str) -> str:
        """What one of the trivial baselines gives. It quotes no data, so a card may show it."""
        if name == "fixed":
            return f"“{self.task.fixed_sentence}” for every example"
        return BASELINES.get(name) or self.task.baseline_descriptions.get(name, "a baseline of the task")

    def save(self, folder: Path) -> None:
        """Write `report.json` in `folder`."""
        stored = self.model_dump(exclude_unset=True, by_alias=True)
        write_json(folder / REPORT_JSON, ({"answers": stored["answers"]} if self.answers else {}) | stored)
