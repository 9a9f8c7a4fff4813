"""The prompt of an evaluation that has no saved model to give it."""

from collections.abc import Sequence
from dataclasses import dataclass

from visp_trl.data.messages import OWN_PROMPT, Message, has_prompts, is_chat, reward_messages
from visp_trl.data.prompt_templates import checked_template, refuse_unread_prompts, template_fields
from visp_trl.data.rows import Row, having
from visp_trl.data.task import DEFAULT_TASK, Chat, Task, choose_task, load_task
from visp_trl.policies.prompts import build_prompt
from visp_trl.settings.schema import PARTS


@dataclass(frozen=True)
class Question:
    """What a stock model is asked, or what the models behind prediction files were.

    Attributes:
        task: What `--task` gave, if anything.
        prompt_template: By default the task's, or else the table's own prompts.
    """

    task: str | None = None
    prompt_template: str | None = None

    @property
    def template(self) -> str | None:
        if self.prompt_template is not None:
            return checked_template(self.prompt_template)
        return load_task(self.task).default_template if self.task else None

    @property
    def fields(self) -> list[str]:
        """The columns that the table must have for the template."""
        return [name for name in template_fields(self.template or "") if name not in PARTS]

    def fitted_to(self, rows: Sequence[Row]) -> "Question":
        """Take the table's own prompts where there is no template, as a training run does."""
        if has_prompts(rows) and self.task in (None, DEFAULT_TASK, Task.name, Chat.name):
            if self.template is None:
                return Question(self.task or (Chat.name if is_chat(rows[0]) else None), OWN_PROMPT)
            refuse_unread_prompts(rows, self.template)
        return Question(self.task, self.template)

    def is_known_for(self, rows: Sequence[Row]) -> bool:
        """Whether there is a prompt to build. Unless it is named, the default task's is for rows with a target."""
        return self.template is not None or self.task not in (None, Task.name) or bool(having(rows, "target").any())

    def reward_prompt(self, row: Row) -> str | list[Message]:
        """A row's prompt as a reward gets it, which is empty if nothing says what was asked."""
        if not self.is_known_for([row]):
            return ""
        task = choose_task(self.task, self.template)
        text = build_prompt(row, PARTS if self.template else (), (), self.template, task)
        return reward_messages(row, text) if task.rewards_get_messages else text
