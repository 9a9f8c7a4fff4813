"""Reward models that TRL, PEFT or `train-reward` saved give here the scores that they give there."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from pytest import approx
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

from visp_trl import UserError, load_rewards
from visp_trl.models.pretrained import locate
from visp_trl.models.text_reward_model import TextRewardModel
from visp_trl.scoring.ranker import load_ranker, save_ranker

CPU = torch.device("cpu")
TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
PROMPTS, COMMENTS = ["Is it dry?", "Say more."], ["so fun", "what a lovely day"]


def language_model(folder, template=TEMPLATE):
    tokenizer = AutoTokenizer.from_pretrained(locate("tiny:smolvlm"))
    tokenizer.chat_template = template
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for part in (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def chat(role, texts):
    return [[{"role": role, "content": text}] for text in texts]


@pytest.mark.parametrize(("template", "lora"), [(TEMPLATE, False), (TEMPLATE, True), (None, False)], ids=bool)
def test_a_reward_model_of_trls_gets_the_prompt_and_the_comment(tmp_path, monkeypatch, template, lora):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from trl import RewardConfig, RewardTrainer, apply_chat_template

    pairs = {"prompt": PROMPTS, "chosen": COMMENTS, "rejected": COMMENTS[::-1]}
    if template:
        pairs = {name: chat("user" if name == "prompt" else "assistant", texts) for name, texts in pairs.items()}
    trainer = RewardTrainer(
        language_model(tmp_path / "base", template),
        RewardConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, activation_checkpointing=False),
        train_dataset=Dataset.from_dict(pairs),
        peft_config=LoraConfig(task_type="SEQ_CLS", init_lora_weights=False) if lora else None,
    )
    trainer.save_model(str(tmp_path / "rm"))
    tokenizer, texts = trainer.processing_class, list(map(lambda a, b: a + b, pairs["prompt"], pairs["chosen"]))
    texts = [apply_chat_template({"messages": text}, tokenizer)["text"] if template else text for text in texts]
    inputs = tokenizer(text=texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
    expected = approx(trainer.model.eval()(**inputs).logits[:, 0].tolist(), abs=1e-5)

    mix = load_rewards([str(tmp_path / "rm")], device=CPU)
    assert mix(prompts=PROMPTS, completions=COMMENTS) == expected
    assert mix(prompts=pairs["prompt"], completions=pairs["chosen"]) == expected
    save_ranker(mix, tmp_path / "model")
    assert load_ranker(tmp_path / "model", [], CPU, "no")(prompts=PROMPTS, completions=COMMENTS) == expected
    with pytest.raises(UserError, match="with its prompt, and there is none here"):
        mix(completions=COMMENTS)


def test_an_adapter_on_a_classifier_needs_its_head(tmp_path):
    base, tokenizer = locate("tiny:bert"), AutoTokenizer.from_pretrained(locate("tiny:bert"))
    for task in (None, "SEQ_CLS"):
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        model.classifier.weight.data.normal_()
        model = get_peft_model(model, LoraConfig(task_type=task, init_lora_weights=False)).eval()
        model.save_pretrained(tmp_path / str(task))
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, 2].item() for text in COMMENTS]
    mix = load_rewards([str(tmp_path / "SEQ_CLS")], options={"SEQ_CLS": {"label": 2}}, device=CPU)
    assert mix(completions=COMMENTS) == approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="scores would be random"):
        load_rewards([str(tmp_path / "None")], device=CPU)


def test_an_adapter_judges_as_its_merged_model_does(tmp_path):
    base = language_model(tmp_path / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    for part in (model.merge_and_unload(), AutoTokenizer.from_pretrained(base)):
        part.save_pretrained(tmp_path / "merged")
    adapted, merged, plain = (
        load_rewards([f"llm_judge:{tmp_path / name}"], options={"llm_judge": {"cache": False}})(completions=["fun"])
        for name in ("adapter", "merged", "base")
    )
    assert adapted == approx(merged) != plain


def test_a_learnt_reward_reads_a_text_whole_or_gives_no_score(tmp_path):
    scorer = TextRewardModel("tiny:bert", "no", max_length=None, plain_text=False)
    scorer.model.eval().classifier.weight.data.normal_()
    scorer.tokenizer.model_max_length = 8  # as an earlier release saved it
    scorer.save_pretrained(tmp_path)
    texts = ["rain " * 12 + ending for ending in ("great day", "so late")]
    expected = scorer([{"text": text} for text in texts]).tolist()
    assert expected[0] != expected[1]
    scores = load_rewards([str(tmp_path)], device=CPU)(completions=[*texts, "rain " * 600])
    assert (scores[:2], scores[2]) == (approx(expected, abs=1e-6), None)
