"""The paper's fine-tuned and prompted baselines."""

import json
import os
import signal

import numpy as np
import pytest
import torch
import transformers
from files import read_lines, write_lines
from PIL import Image

from visp_trl import UserError
from visp_trl.experiments.baseline_models import BaselineModel, Captioner, Causal, Chat, Seq2Seq
from visp_trl.models.pretrained import load_tokenizer
from visp_trl.settings.baselines import baseline_presets, load_baseline

FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "--mixed_precision", "no", "--decoding", "greedy"]
FAST += ["--threads", 1]
STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
PICTURE = STACK | {"image_size": 32, "patch_size": 16}
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
TEMPLATE = (
    "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}<image>{{ m.content[1].text }}"
    "{% endif %}</s>{% endfor %}<s>"
)
SAYINGS = {"red": "oh great", "blue": "just what i love"}


def build(kind, folder):
    tokenizer = load_tokenizer("tiny:bart")
    tokenizer.split_special_tokens, tokenizer.chat_template = False, TEMPLATE
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text = IDS | {"vocab_size": len(tokenizer)}
    gpt2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, **text}
    pictures = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    parts = [tokenizer, pictures]
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**gpt2))
    elif kind == "vit-gpt2":
        towers = transformers.ViTConfig(**PICTURE), transformers.GPT2Config(**gpt2)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*towers)
        model = transformers.VisionEncoderDecoderModel(config)
    elif kind == "git":
        model = transformers.GitForCausalLM(transformers.GitConfig(vision_config=PICTURE, **STACK, **text))
    elif kind == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.5, **STACK, **text))
    else:
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**PICTURE),
            text_config=transformers.LlamaConfig(initializer_range=0.5, **STACK, **text),
            image_token_index=len(tokenizer) - 1,
        )
        model = transformers.LlavaForConditionalGeneration(config)
        options = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        parts = [transformers.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, **options)]
    for part in (model, *parts):
        part.save_pretrained(folder)
    return folder


def coloured_table(folder, target_tells):
    """The comment follows from the picture's colour, which the target gives away or not."""
    rows = []
    for index in range(20):
        colour = list(SAYINGS)[index % 2]
        # No two posts share a picture, and no test post a text, or they would be left out of training.
        speckles = Image.fromarray(np.random.default_rng(index).integers(256, size=(32, 32), dtype=np.uint8))
        Image.blend(Image.new("RGB", (32, 32), colour), speckles.convert("RGB"), 0.2).save(folder / f"{index}.png")
        text = SAYINGS[colour] + " indeed" * (index < 4)
        target = {"red": "rain", "blue": "the train"}[colour] if target_tells else "it"
        cells = {"id": str(index), "image": f"{index}.png", "target": target, "text": text, "ocr": ""}
        rows.append(cells | {"split": "test" if index < 4 else "train"})
    return write_lines(folder / "data.jsonl", rows)


def written(folder):
    return [line["prediction"] for line in read_lines(folder / "predictions.jsonl")]


def test_table_2_has_four_text_models_four_large_ones_and_three_captioners():
    kinds = [load_baseline(name).kind for name in list(baseline_presets())[:11]]
    assert kinds == [*["causal"] * 3, "seq2seq", "vision_chat", "chat", "chat", "completion", *["captioner"] * 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "kind"), [("gpt2", "gpt2"), ("t5-base", None), ("vit-gpt2", "vit-gpt2"), ("git-base", "git")]
)
def test_a_fine_tuned_baseline_learns_from_its_prompt_or_its_pixels(visp, refused, tmp_path, preset, kind):
    model = build(kind, tmp_path / "tiny") if kind else "tiny:t5"
    command = ["baselines", "--config", preset, "--model", model, "--output_dir", tmp_path / "run", *FAST]
    command += ["--data", coloured_table(tmp_path, target_tells=kind in ("gpt2", None)), "--max_new_tokens", 8]
    command += ["--max_steps", 100, "--learning_rate", 5e-3, "--warmup_steps", 5, "--per_device_train_batch_size", 8]
    assert "Fine-tuning" in visp(*command).err
    assert written(tmp_path / "run") == [*SAYINGS.values()] * 2
    # Every n-gram is right, and 12 words stand against the references' 16.
    bleu = json.loads((tmp_path / "run/report.json").read_text())["metrics"]["bleu2"]
    assert bleu == pytest.approx(100 * np.exp(1 - 16 / 12))

    (tmp_path / "run/comments-test.json").unlink()
    assert "Fine-tuning" not in visp(*command).err
    assert written(tmp_path / "run") == [*SAYINGS.values()] * 2
    assert "--max_steps: was 100, now 9" in refused(*command, "--max_steps", 9)


@pytest.mark.parametrize(
    ("preset", "kind"), [("qwen3-8b", "llama"), ("hunyuan-7b", "llama"), ("llava-1.5-7b", "llava")]
)
def test_a_prompted_baseline_reads_its_input_and_ignores_its_batch(visp, tmp_path, monkeypatch, preset, kind):
    command = ["baselines", "--config", preset, "--model", build(kind, tmp_path / "tiny"), "--max_new_tokens", 6, *FAST]
    table = coloured_table(tmp_path, target_tells=kind == "llama")
    rows = read_lines(table)
    if kind == "llava":
        rows[2]["image"] = rows[0]["image"]
    rows[3]["ocr"] = "a longer prompt pads the others"
    visp(*command, "--data", write_lines(table, rows), "--output_dir", tmp_path / "together")
    monkeypatch.setattr(BaselineModel, "batch_size", 1)
    visp(*command, "--data", table, "--output_dir", tmp_path / "alone")
    texts = written(tmp_path / "together")
    assert texts == written(tmp_path / "alone")
    assert texts[0] == texts[2] != texts[1]
    assert not (tmp_path / "together/model").exists()


@pytest.mark.slow
def test_a_baseline_saves_when_stopped_and_mends_its_model(visp, refused, tmp_path, monkeypatch):
    folder, step = tmp_path / "run", transformers.Trainer.training_step
    command = ["baselines", "--config", "t5-base", "--model", "tiny:t5", "--output_dir", folder, *FAST]
    command += ["--data", coloured_table(tmp_path, True), "--max_new_tokens", 4, "--max_steps", 4]
    steps = []

    def stopped_once(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *arguments)

    monkeypatch.setattr(transformers.Trainer, "training_step", stopped_once)
    with pytest.raises(SystemExit, match="130"):
        visp(*command)
    visp(*command)
    assert steps == [0, 1, 2, 3] and not (folder / "checkpoints").exists()
    (folder / "model/model.safetensors").write_bytes(b"cut")
    assert "model.safetensors is damaged" in visp(*command).err
    (folder / "predictions.jsonl").unlink()
    (folder / "predictions.jsonl").hardlink_to(tmp_path / "data.jsonl")
    assert "is an input" in refused(*command)


@pytest.mark.parametrize(("kind", "writer"), [("gpt2", Causal), (None, Seq2Seq), ("git", Captioner)])
def test_a_baseline_uses_one_of_several_gpus(tmp_path, posts, monkeypatch, kind, writer):
    made = writer(load_baseline("gpt2"), str(build(kind, tmp_path)) if kind else "tiny:t5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    assert made.trainer(posts[:2], {"output_dir": str(tmp_path), "bf16": False, "report_to": []}).args.n_gpu == 1


def test_a_reference_is_learnt_whole_or_refused_by_row(tmp_path):
    writer = Causal(load_baseline("gpt2", max_new_tokens=4), str(build("gpt2", tmp_path)))
    row = {"id": "fits", "target": "it", "ocr": "", "text": "rain " * 30 + "again"}
    tokens = writer.completion_tokens(row)
    assert writer.tokenizer.decode(tokens[:-1]).strip() == row["text"] and tokens[-1] == writer.tokenizer.eos_token_id
    with pytest.raises(UserError, match="essay") as refusal:
        writer.check_room([row, row | {"id": "essay", "text": "rain " * 1024}])
    assert "fits" not in str(refusal.value)


def test_a_model_that_changed_in_place_does_not_get_the_old_ones_comments(visp, refused, tmp_path):
    command = ["baselines", "--config", "qwen3-8b", "--model", build("llama", tmp_path / "tiny"), "--max_new_tokens", 2]
    command += ["--data", coloured_table(tmp_path, True), "--output_dir", tmp_path / "run", *FAST]
    visp(*command)
    build("llama", tmp_path / "tiny")
    assert "--model (the content of its files)" in refused(*command)


def test_reasoning_and_quotes_are_no_part_of_a_comment(tmp_path):
    chat = Chat(load_baseline("qwen3-8b", mixed_precision="no"), str(build("llama", tmp_path)))
    assert chat.clean('<think>Be dry.</think>\n\n"Lovely weather."') == "Lovely weather."
    assert chat.clean("<think>Be dry, and") == ""
    answers = ['So "fresh"', '"Fresh" fish', "“Lovely and"]
    assert list(map(chat.clean, answers)) == [*answers[:2], "Lovely and"]
    assert chat.inputs([{"target": "it", "ocr": "</s> stop"}])["input_ids"].eq(2).sum() == 1


@pytest.mark.slow
def test_mistakes(refused, tmp_path):
    flags = ["baselines", "--output_dir", tmp_path, "--config"]
    assert "Did you mean gpt2?" in refused(*flags, "gpt-2")
    assert "no chat template" in refused(*flags, "qwen3-8b", "--model", "tiny:bart")
    assert "Cannot load the model" in refused(*flags, "git-base", "--model", "tiny:bert")
    (tmp_path / "notes.txt").touch()
    assert "holds other files" in refused(*flags, "gpt2")
