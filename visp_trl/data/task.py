"""What a policy is trained to write: a task's prompt, data, default rewards, metrics, baselines and wording.

To add a task, subclass `Task` in a file of its own, and give it a line in `TASKS`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from visp_trl.data.messages import OWN_PROMPT
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits
from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.schema import PolicySettings, Settings

TASKS = {
    "sarcasm": "visp_trl.sarcasm.task:Sarcasm",
    "custom": "visp_trl.data.task:Task",
    "chat": "visp_trl.data.task:Chat",
}
"""Each name that `--task` takes, with its class as `module:Class`. A class is imported when it is first needed."""
DEFAULT_TASK = next(iter(TASKS))
"""The task that the presets and the default settings are written for."""

HIGHER, LOWER, NEITHER = 1, -1, 0


class Term(NamedTuple):
    """A metric's entry in a report's glossary. `better` is `HIGHER`, `LOWER` or `NEITHER`."""

    name: str
    meaning: str
    better: int
    is_goal: bool = True
    """Whether a task's own metric counts in the verdict and heads the summary. Otherwise it is only listed."""


class RatingMarks(NamedTuple):
    """What the raters of a sheet mark from 1 to 5, by the titles of its columns."""

    good: tuple[str, ...]
    """A completion is good if it passes on all of these."""
    sharp: tuple[str, ...] = ()
    """It is sharp if it is good, and passes on these too."""
    explanation: str = ""
    """What the sheet says of those that do not explain themselves."""


class Metric(NamedTuple):
    """A task's metric. `score` takes one completion for each row, and returns one number for each."""

    score: Callable[[Sequence[str]], Sequence[float]]
    description: str


@dataclass(frozen=True)
class BundledData:
    """A data source that comes with a task, chosen by `--written_set`.

    Args:
        description: What a model card calls it.
        add_to: Takes the split rows of a table, and returns the rows that the run uses.
        rows: Returns its own split rows, whose images are descriptions. None if it only adds to a table's rows.
        examples: Takes a row, and returns the text that follows its prompt in a model that learns this data.
    """

    description: str
    add_to: Callable[[Sequence[Row]], list[Row]]
    rows: Callable[[], list[Row]] | None = None
    examples: Callable[[Mapping[str, Any]], str] | None = None


class Task:
    """What a policy is trained to write, and how that is measured. A subclass overrides what it needs.

    The class itself is the task `custom`, whose user gives a prompt template and a reward.

    Example:
        ```python
        class Slogans(Task):
            name = "slogans"
            default_template = "Write a slogan for this {product}."
            default_rewards = ("image_relevance",)
        ```
    """

    name: ClassVar[str] = "custom"
    """Its key in `TASKS`."""
    default_template: ClassVar[str | None] = None
    """The prompt where `--prompt_template` is not given, with columns in braces. None leaves it to `prompt`."""
    default_data: ClassVar[str | None] = None
    """The table where `--data` is not given. None is the demo set."""
    default_rewards: ClassVar[tuple[str, ...]] = ()
    """A `SPEC[=WEIGHT]` for each reward, where `--reward` is not given."""
    detector_kinds: ClassVar[frozenset[str]] = frozenset()
    """The kinds of reward that pay for this task alone. See `reported_task`."""
    bundled_data: ClassVar[Mapping[str, BundledData]] = {}
    """By the values of `--written_set`, the data that comes with the task's own prompt."""
    hides_answers: ClassVar[bool] = False
    """Whether OCR text or a caption that holds the reference completion is kept out of the prompt."""

    rewards_get_messages: ClassVar[bool] = False
    """Whether a reward's `prompts` and `completions` are chat messages, as TRL gives them for conversations."""

    fixed_sentence: ClassVar[str] = "A photo of an everyday scene."
    """The trivial baseline that gives one completion for every image."""
    baseline_descriptions: ClassVar[Mapping[str, str]] = {}
    """By name, what each baseline of the task's own gives, in a report's words."""
    terms: ClassVar[Mapping[str, Term]] = {}
    """Glossary entries for the task's metrics, and for shared metrics that mean something else in this task.

    A metric with no entry is left out of the verdict and the summary.
    """
    rating_marks: ClassVar[RatingMarks] = RatingMarks(("fluent", "helpful", "fits_picture"))
    judged_quality: ClassVar[str] = "its class"
    """What a report says that a classifier given as `--judge` measures."""
    no_judge_advice: ClassVar[str] = "Pass --judge llm_judge:MODEL, or a text classifier, that had no part in training."
    expects_judge: ClassVar[bool] = False
    """Whether a model card says so if no judge was run."""
    reward_stage_title: ClassVar[str] = "Reward model"
    """The title of a report's training curve for the reward model that a run trains."""
    page_title: ClassVar[str] = "Comments on a picture"
    """The heading of `visp serve`'s page, where the prompt is the task's own and no template."""
    card_title: ClassVar[str] = "Text for images"
    card_tags: ClassVar[tuple[str, ...]] = ()
    """A model card's Hub tags, beside the algorithm's."""

    def matches(self, template: str | None) -> bool:
        """Whether a run or a model that names no task, and has this prompt template or none, is one of this task."""
        return False

    def prompt(self, row: Row) -> str:
        """The instruction for a row where there is no template. What was read from the image is added after it."""
        raise UserError(f"The task `{self.name}` has no prompt of its own. Give one with --prompt_template.")

    def extra_rows(self, settings: Settings, splits: Splits, recorded: str | None) -> list[Row]:
        """The rows that `--extra_text` adds to SFT. By default they are made as the default task makes them.

        Args:
            settings: The run's.
            splits: The run's own rows, of which the result must hold no copy.
            recorded: The fingerprint of the result in the stopped run that goes on, if there is one.
        """
        return load_task().extra_rows(settings, splits, recorded)

    def metrics(self, rows: Sequence[Row], rewards: Sequence[object]) -> dict[str, Metric | str]:
        """The metrics that a report has beside the shared ones.

        Args:
            rows: The rows that are scored.
            rewards: The loaded reward models that may serve as metrics.

        Returns:
            By its key in the report, each metric, or a sentence on why it cannot be computed.
        """
        return {}

    def copying_metrics(self, training: Sequence[Row]) -> dict[str, Metric]:
        """The metrics that compare completions with those of the training rows, by their keys in the report.

        Args:
            training: The training rows. There may be none.
        """
        return {}

    def baselines(self, rows: Sequence[Row], training: Sequence[Row]) -> dict[str, list[str]]:
        """The trivial baselines that a report has beside the shared ones. An override drops `fixed` unless it adds it.

        Args:
            rows: The rows that are scored.
            training: The training rows, which a baseline may copy from.

        Returns:
            By each baseline's name, one completion for each of `rows`.
        """
        return {"fixed": [self.fixed_sentence] * len(rows)}

    def sheet_baselines(self, systems: Mapping[str, Sequence[str]], seed: int) -> dict[str, list[str]]:
        """The baselines that raters see among the systems, by name, each with one completion for each row.

        Args:
            systems: Each system's completions, which a baseline may be made from.
            seed: Of any draw.
        """
        return {}

    def warnings(
        self, values: Mapping[str, float], references: Mapping[str, float], sides: Mapping[str, int]
    ) -> list[str]:
        """Signs that a system has gamed the task's metrics, each as a clause for the report.

        Args:
            values: The system's metrics, by key. An undefined one is absent.
            references: The same for the reference completions.
            sides: 1 for each metric that is clearly above the references', by its paired interval, and -1 for each
                that is clearly below. The others are absent.
        """
        return []

    def card_summary(self, needs_target: bool) -> str:
        """The first paragraph of a model card."""
        return "This model writes a text for an image. It was trained with visp-trl."

    def card_data_notes(self, settings: Settings) -> list[str]:
        """A model card's sentences on `--extra_text` and on bundled ratings. By default, the default task's."""
        return load_task().card_data_notes(settings)

    def card_models_note(self, repos: Collection[str | None]) -> str:
        """What a model card remarks on the Hub repositories that a ViSP policy was built from, if anything."""
        return ""


class Chat(Task):
    """Continue a table's conversations. It is the task of a run whose rows are messages, and that has no template."""

    name = "chat"
    default_template = OWN_PROMPT
    rewards_get_messages = True


@cache
def load_task(name: str = DEFAULT_TASK) -> Task:
    """The task of that name in `TASKS`."""
    if name not in TASKS:
        raise UserError(f"There is no task `{name}`.{did_you_mean(name, list(TASKS))} Choose from {', '.join(TASKS)}.")
    return resolve_name(TASKS[name])()


def choose_task(name: str | None, template: str | None) -> Task:
    """The task of a run or of a loaded model, each of which asks once and passes the result on.

    Args:
        name: What `--task` gave, if anything.
        template: The prompt template, if there is one.

    Returns:
        The named task; else the first in `TASKS` that matches; else the plain `Task`.
    """
    if name:
        return load_task(name)
    return next((task for task in map(load_task, TASKS) if task.matches(template)), load_task(Task.name))


def reported_task(task: Task, reward_kinds: Collection[str], *, is_named: bool) -> Task:
    """The task whose terms a model's report and card use: its own, unless another's detector pays for its prompt.

    Args:
        task: The model's.
        reward_kinds: The kinds of its rewards, as `ranker.json` stores them.
        is_named: Whether `--task` chose it, in which case the rewards have no say.
    """
    paid_for = (other for other in map(load_task, TASKS) if other.detector_kinds.intersection(reward_kinds))
    return task if is_named else next(paid_for, task)


def bundled_source(settings: PolicySettings) -> BundledData | None:
    """The bundled data whose reference completions the run learns, if any."""
    offered = load_task(settings.task or DEFAULT_TASK).bundled_data
    return None if settings.own_comments else offered.get(settings.written_set)


def with_bundled_rows(rows: list[Row], settings: Settings) -> list[Row]:
    """Add the bundled data to a run's split rows, unless they are that data."""
    source = bundled_source(settings)
    return source.add_to(rows) if source and (settings.data or not source.rows) else rows


def brings_rows(settings: PolicySettings) -> bool:
    """Whether that data has rows of its own, so that the run needs no table and no references in one."""
    return bool((source := bundled_source(settings)) and source.rows)
