"""Any Transformers text classifier as a reward or a judge."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from visp_trl.data.messages import text_of
from visp_trl.data.rows import Row
from visp_trl.data.text import as_read_by, judge_spelling
from visp_trl.errors import UserError
from visp_trl.models.adapters import StockAdapter
from visp_trl.models.pretrained import (
    TRAINING_ARGUMENTS,
    load_tokenizer,
    load_weights,
    local_folder,
    locate,
    pinned,
    public_name,
)
from visp_trl.models.sharing_scope import once_in_scope
from visp_trl.models.texts import SAMPLE_TEXTS, Encoded, encode_each, longest_whole_input, run_unpadded, trying_out
from visp_trl.runtime import autocast
from visp_trl.scoring.calling import as_messages
from visp_trl.scoring.reward import ModelReward
from visp_trl.settings.reward_options import ClassOptions
from visp_trl.settings.schema import TOXICITY_MODEL
from visp_trl.storage import read_json

logger = logging.getLogger(__name__)

JUDGE_RESULT = "judge.json"

_BATCH_SIZE = 32


class TextClassifier(ModelReward):
    """Scores a text by the probability of the class `label`, by default the ironic one.

    A model with one output, such as a reward model from TRL or from `visp train-reward`, gives that output as it is.
    """

    kind = "classifier"
    options_class = ClassOptions
    label_pattern, label_names = r"(sarcas|iron)\w*", "sarcasm or irony"

    def __init__(self, name: str, device: torch.device, precision: str = "no", label: str | None = None) -> None:
        self.name, self.precision = name, precision
        self.model, self.tokenizer = once_in_scope((name, device), partial(_model_and_tokenizer, name))
        self.model.to(device).eval()
        self.folder = local_folder(name) if hasattr(self.model.config, "plain_text") else None  # from train-reward
        labels = self.model.config.id2label
        self._given_label = label
        if label is not None:
            self.label = chosen_class(labels, label)
        else:
            self.label = 0 if len(labels) == 1 else named_class(labels, self.label_pattern)
        if self.label is None:
            raise UserError(
                f"`{name}` has the classes {', '.join(map(str, labels.values()))}, and not exactly one is named "
                f"{label or self.label_names}. Name one as its `label` in --reward_options."
            )
        self.max_length = longest_whole_input(self.model, self.tokenizer)
        self.reads_prompt = self._is_reward_model()
        if self.reads_prompt:
            self.model.config.reads_prompt = True  # for a saved copy, which lacks what showed it
        with trying_out(name, "a classifier"):
            self.logits(SAMPLE_TEXTS)

    @classmethod
    def recognises(cls, config: PretrainedConfig | None) -> bool:
        return not config or any(name.endswith("ForSequenceClassification") for name in config.architectures or ())

    def __call__(self, completions: list[Any], prompts: Sequence[Any] | None = None, **_: Any) -> list[Any]:
        """Score the completions. Where one is too long, a reward model gives None and a classifier reads its start."""
        texts = self._texts(completions, prompts)
        if not texts:
            return []
        scores = self._class_scores(self.logits(texts))[:, self.label].tolist()
        encoded = self._encode(as_read_by(self.model.config, texts), None)["input_ids"]
        is_learnt = self.reads_prompt or self.folder is not None
        if overlong := {index for index, ids in enumerate(encoded) if len(ids) > self.max_length}:
            logger.warning(
                "`%s` reads %d tokens at most, so it %s %d of %d texts, such as %.60r.",
                *(self.name, self.max_length, "gives no score to" if is_learnt else "scores only the start of"),
                *(len(overlong), len(texts), completions[min(overlong)]),
            )
        return [None if is_learnt and index in overlong else score for index, score in enumerate(scores)]

    def on_rows(self, rows: Sequence[Row], completions: Sequence[str]) -> list[float | None]:
        """Score one completion for each row as a report does: by its text alone, in the judges' spelling."""
        return self([judge_spelling(text) for text in completions])

    def describe(self, quality: str) -> str:
        """What its figure means as a report's judge. Unless it was given a `label`, it judges the task's `quality`."""
        meaning = f"mean probability of {self._given_label or quality} by {public_name(self.name)}"
        if not (result := Path(self.name, JUDGE_RESULT)).exists():
            return meaning
        return f"{meaning}, which is {read_json(result)['test']['accuracy']:.1%} accurate on its own test split"

    def _is_reward_model(self) -> bool:
        """Whether it is one of TRL's: one unnamed output, and a chat template or `RewardTrainer`'s arguments."""
        config = self.model.config
        if dict(config.id2label) != {0: "LABEL_0"} or hasattr(config, "plain_text"):
            return False
        if hasattr(config, "reads_prompt") or self.tokenizer.chat_template:
            return bool(getattr(config, "reads_prompt", True))
        arguments = Path(locate(pinned(self.name), weights=False), TRAINING_ARGUMENTS)
        return arguments.is_file() and b"RewardConfig" in arguments.read_bytes()

    def _texts(self, completions: list[Any], prompts: Sequence[Any] | None) -> list[str]:
        """A reward model gets what TRL's GRPO gives it: the prompt and the completion, in its chat template if any."""
        texts = [text_of(completion, "assistant") for completion in completions]
        if not self.reads_prompt:
            return texts
        if prompts is None:
            raise UserError(
                f"`{self.name}` is a reward model that reads a completion with its prompt, and there is none here. "
                "Use it as a --reward, or pass it `prompts`."
            )
        if not self.tokenizer.chat_template:
            return [text_of(prompt) + text for prompt, text in zip(prompts, texts, strict=True)]
        pairs = zip(prompts, completions, strict=True)
        chats = [as_messages(prompt, "user") + as_messages(completion, "assistant") for prompt, completion in pairs]
        return [self.tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]

    def _encode(self, texts: list[str], max_length: int | None) -> Encoded:
        as_in_trl = {"add_special_tokens": False, "split_special_tokens": False} if self.reads_prompt else {}
        return encode_each(self.tokenizer, texts, max_length, **as_in_trl)

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> torch.Tensor:
        """The raw outputs, of shape (texts, classes)."""

        def forward(**inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**inputs).logits.float()

        encode = partial(self._encode, max_length=self.max_length)
        # A decoder with no padding token takes one text at a time.
        size = 1 if getattr(self.model.config.get_text_config(), "pad_token_id", None) is None else _BATCH_SIZE
        with autocast(self.model.device, self.precision):
            return run_unpadded(forward, encode, as_read_by(self.model.config, texts), size, self.model.device)

    def _class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[1] == 1:
            return -logits if denies(self.model.config.id2label[0]) and self._given_label is None else logits
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if is_multi_label else logits.softmax(-1)


class ToxicityClassifier(TextClassifier):
    """The probability that a text is toxic."""

    label_pattern, label_names = r"toxic(ity)?", "toxic"

    def _is_reward_model(self) -> bool:
        return False


class ToxicityPenalty(ToxicityClassifier):
    """Minus the probability that a completion is toxic."""

    kind = "toxicity"
    default_model = TOXICITY_MODEL

    def __call__(self, completions: list[Any], prompts: Sequence[Any] | None = None, **_: Any) -> list[Any]:
        return [score and -score for score in super().__call__(completions, prompts)]


def _model_and_tokenizer(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if not (adapter := StockAdapter.find(name)):
        return load_weights(AutoModelForSequenceClassification, name), load_tokenizer(name)
    tokenizer = load_tokenizer(adapter.holder_of("tokenizer_config.json"))
    model = adapter.merged(AutoModelForSequenceClassification, len(tokenizer), config=adapter.classifier_config())
    if getattr(model.config.get_text_config(), "pad_token_id", None) is None:  # as TRL did when it trained the adapter
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


_YES = r"yes|y|true|positive|pos|1"
_NO = r"no|n|false|negative|neg|0|literal|plain|neutral|normal|regular|sincere|serious|genuine|safe|clean|none|other"


def named_class(labels: Mapping[int, str], pattern: str) -> int | None:
    """The class that `pattern` names. Of two, the names that say yes or no decide next, and then it is the second."""
    names = {index: _words(label) for index, label in labels.items()}
    denied = {index for index, name in names.items() if denies(name)}
    exact = [index for index, name in names.items() if re.fullmatch(rf"(is )?({pattern})", name)]
    holding = [index for index, name in names.items() if re.search(rf"\b({pattern})\b", name) and index not in denied]
    if found := exact or holding:
        return found[0] if len(found) == 1 else None
    if len(names) != 2:
        return None
    leaning = {
        index: bool(re.fullmatch(_YES, name)) - bool(index in denied or re.fullmatch(_NO, name))
        for index, name in names.items()
    }
    return max(names, key=lambda index: (leaning[index], index))


def chosen_class(labels: Mapping[int, str], wanted: str) -> int | None:
    """The class of that name; else the one that differs in case alone; else that of that number."""
    exact = [index for index, label in labels.items() if str(label) == wanted]
    but_for_case = [index for index, label in labels.items() if str(label).casefold() == wanted.casefold()]
    found = exact or but_for_case or [index for index in labels if str(index) == wanted]
    return found[0] if len(found) == 1 else None


def denies(label: str) -> bool:
    """Whether the name of a class is a negation, such as "not_toxic"."""
    return bool(re.search(r"\b(not|non|no|without) \w|\b(not|non|no|un)(sarcas|iron|toxic|hate)", _words(label)))


def _words(label: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label)))).lower()
