"""Tokenise conversations in a model's chat template, so that users' text never becomes a control token."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from visp_trl.data.messages import Message, parts_of, text_of
from visp_trl.errors import UserError, first_line

logger = logging.getLogger(__name__)

QUESTION, _ANSWER = "question0", "answer0"
_THINK, _END_OF_THOUGHT = "<think>", "</think>"
_TILE_MARK = re.compile(r"<row_\d+_col_\d+>|<global-img>")
_CUT = "\udfff"  # no text holds a lone surrogate
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.content + (eos_token if turn.role == 'assistant' else '') + '\\n' }}{% endfor %}"
)


class TemplateRefusal(UserError):
    """A chat template did not take a conversation."""


class Chat:
    """A model's chat template: the tokens of a prompt, and those of the assistant's answer to it.

    Attributes:
        processor: The stock processor, or the tokenizer of a text-only model.
        controls: The tokens that stand for no text, by id.
        answer_marks: The ids of those that the template writes inside an answer, so that the model must sample them.
        end_token_id: The token that ends an answer.
    """

    def __init__(self, processor: Any, name: object) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.sees_images = processor is not self.tokenizer
        processor.chat_template = processor.chat_template or self.tokenizer.chat_template or self._plain_template(name)
        self.question = user_turn(None, QUESTION)
        try:
            asked = self.render(self.question)
            answered, with_thought = self._answered(_ANSWER), self._answered(_ANSWER, thinking="Hm.")
            continued = self.render([*self.question, {"role": "assistant", "content": _ANSWER}, *self.question])
            if QUESTION not in asked or _ANSWER not in answered:
                raise TemplateRefusal("it leaves out the text")
        except TemplateRefusal as error:
            raise UserError(
                f"The chat template of `{name}` cannot take {'an image' if self.sees_images else 'a question'} "
                f"({error}). Choose the model's instruction-tuned version."
            ) from None
        self._cue, self._after_answer = asked.partition(QUESTION)[2], answered.partition(_ANSWER)[2]
        self.controls = _control_tokens(processor, self.tokenizer, asked + answered)
        self._spellings = re.compile("(?=" + "|".join(map(re.escape, self.controls.values())) + ")")

        # An answer follows the cue as it is at inference, even where the template writes a finished turn otherwise.
        self._opens_thought = self._cue.rstrip().endswith(_THINK)
        self._before_answer = _after(asked, answered).partition(_ANSWER)[0]
        if self._opens_thought and _END_OF_THOUGHT not in self._before_answer:
            self._before_answer += f"\n{_END_OF_THOUGHT}\n\n"
        self.answer_marks = self.controls.keys() & self.ids(_after(asked, with_thought).partition(_ANSWER)[0])

        # Some templates end an answer only with the next turn's first token, and some with none.
        endings = [self._after_answer, continued.partition(_ANSWER)[2], self.tokenizer.eos_token or ""]
        ends = [token for ending in endings for token in self.ids(ending.strip())[:1] if token in self.controls]
        if not ends:
            raise UserError(f"`{name}` has no token that ends an answer. Give its tokenizer an `eos_token`.")
        self.end_token_id = ends[0]

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """The template's text. A text-only model's gets each turn as a string, without its images."""
        turns = [turn | {"content": parts_of(turn) if self.sees_images else text_of([turn])} for turn in messages]
        try:
            return self.processor.apply_chat_template(
                turns, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception as error:  # a template is code, and fails in any way
            raise TemplateRefusal(first_line(error)) from None

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text of a prompt for `ids`, with a placeholder for each image."""
        if messages[0]["role"] == "system" and not self._shows_system_prompt:
            raise TemplateRefusal("it leaves out the system prompt")
        return self.render([turn | {"content": self._guarded_parts(parts_of(turn))} for turn in messages])

    def answer_ids(self, text: str) -> list[int]:
        """The tokens of an answer, without its end. If the template thinks and `text` does not, it thinks nothing."""
        text = self._guarded(text)
        if _END_OF_THOUGHT not in text or _END_OF_THOUGHT not in self._before_answer:
            answer = self._before_answer + text
        else:
            answer = _after(self.render(self.question), self._answered(text)).removesuffix(self._after_answer)
            if _END_OF_THOUGHT not in answer:  # the template drops thoughts
                answer = text
            if self._opens_thought and answer.lstrip().startswith(_THINK):
                answer = answer.lstrip().removeprefix(_THINK).removeprefix("\n" * self._cue.endswith("\n"))
        # A text's first word may have other tokens alone than after the cue.
        cue, both = self.ids(self._cue), self.ids(self._cue + answer)
        return both[len(cue) :] if both[: len(cue)] == cue else self.ids(answer)

    def content_of(self, answer: Sequence[int]) -> str:
        """An answer's `content` as TRL parses it, with the tokenizer's `response_template`: without the thought."""
        from trl.chat_template_utils import parse_response

        return parse_response(self.tokenizer, list(answer), prefix=self.ids(self.render(self.question)))["content"]

    def text_ids(self, text: str) -> list[int]:
        """The tokens of a user's text by itself."""
        return self.ids(self._guarded(text))

    def ids(self, text: str) -> list[int]:
        """The tokens of a template's text, in which the users' has been guarded."""
        options = {"add_special_tokens": False, "verbose": False}
        return [token for piece in text.split(_CUT) for token in self.tokenizer(piece, **options)["input_ids"]]

    @cached_property
    def _shows_system_prompt(self) -> bool:
        return _ANSWER in self.render([{"role": "system", "content": _ANSWER}, *self.question])

    def _guarded(self, text: str) -> str:
        """Mark a cut in each control token that `text` spells."""
        for match in reversed(list(self._spellings.finditer(text))):
            text = text[: match.start() + 1] + _CUT + text[match.start() + 1 :]
        return text

    def _guarded_parts(self, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        worded = [part for part in parts if "text" in part]
        for part in worded:
            part["text"] = self._guarded(part["text"])
        if self._spellings.search("".join(part["text"].strip() for part in worded)):  # in halves, which would be joined
            for part in worded:
                part["text"] += _CUT
        return parts

    def _answered(self, text: str, **fields: str) -> str:
        answer = {"role": "assistant", "content": text, **fields}
        return self.render([*self.question, answer], add_generation_prompt=False)

    def _plain_template(self, name: object) -> str:
        if self.sees_images:
            raise UserError(f"`{name}` has no chat template. Choose the model's instruction-tuned version.")
        logger.info("`%s` has no chat template, so it reads each turn as plain text on a line of its own.", name)
        starts_with_bos = self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return "{{ bos_token }}" * starts_with_bos + _PLAIN_TEMPLATE


def _after(start: str, text: str) -> str:
    return text.removeprefix(start) if text.startswith(start) else ""


def _control_tokens(processor: Any, tokenizer: Any, exchange: str) -> dict[int, str]:
    """The special tokens, and the unmarked ones that lay out turns and images. Those around a thought are text."""
    named = [value for key, value in vars(processor).items() if isinstance(value, str) and key != "chat_template"]
    layout = " ".join([exchange, *named])
    return {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.content not in (_THINK, _END_OF_THOUGHT)
        if token.special
        or _TILE_MARK.fullmatch(token.content)
        or (re.fullmatch(r"<.+>", token.content) and token.content in layout)
    }


def user_turn(image: Any, text: str) -> list[Message]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
