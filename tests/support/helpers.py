import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from visp_trl import PPOConfig, PPOTrainer, SFTConfig, SFTTrainer, VispModel, VispProcessor, launch, load_settings
from visp_trl.models.pretrained import load_tokenizer, locate
from visp_trl.pipeline.inputs import load_inputs
from visp_trl.pipeline.run_folder import fingerprint
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor

ROOT = Path(__file__).parents[2]
SMOKE = ["train", "--config", "smoke", "--threads", "1", "--use_cpu"]
QUIET = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}


def tiny_policy(text="bart", encoder="vit", fusion="cls", frozen=False, lively=False, **processor):
    """`lively` gives weights large enough that every input matters, and comments that end at varied lengths."""
    torch.manual_seed(0)
    model = VispModel.from_parts(
        f"tiny:{text}",
        f"tiny:{encoder}",
        fusion=fusion,
        freeze_image_encoder=frozen,
        vilt_tokenizer="tiny:bert",
        control_vectors="controls" in processor,
    )
    if lively:
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.ndim == 2 and (text == "bart" or "text_model" not in name):
                    weight.normal_(std=0.2)
            if text == "bart":
                model.text_model.final_logits_bias[0, 2] = 6
    return model, VispProcessor.for_model(model, **{"max_new_tokens": 10} | processor)


def tiny_vlm(name="smolvlm", frozen=True, **processor):
    """Its comments end at varied lengths."""
    model = VLMPolicy.from_base(f"tiny:{name}", freeze_image_encoder=frozen)
    with torch.no_grad():
        model.lm_head.weight[3] *= 3
    return model, VLMProcessor.for_model(model, **{"max_new_tokens": 10} | processor)


def coloured_posts(folder, count, seed):
    """The prompts are all the same; only the colour says which comment is right."""
    chance, rows = random.Random(seed), []
    for index in range(count):
        colour = [chance.randint(0, 80) for _ in range(3)]
        colour[index % 2] += 170
        Image.new("RGB", (64, 64), tuple(colour)).save(path := folder / f"{seed}-{index}.png")
        rows.append(
            {"image": str(path), "target": "it", "ocr": "", "text": ["great rain", "lovely traffic"][index % 2]}
        )
    return rows


def ppo_trainer(folder, rows, reward, policy=None, extra=None, **config):
    model, processor = policy or tiny_policy(lively=True)
    defaults = {"per_device_train_batch_size": 4, "max_steps": 2, "k": 3, "learning_rate": 1e-3, "ramp": 0}
    args = PPOConfig(output_dir=str(folder), **QUIET | defaults | config)
    return PPOTrainer(model, args, reward=reward, processing_class=processor, train_dataset=rows, **extra or {})


def one_rollout(trainer, rows):
    return trainer.collect_rollouts([trainer.data_collator(rows)])[0]


def sft_trainer(folder, rows, policy, extra=None, **config):
    args = SFTConfig(output_dir=str(folder), **QUIET | {"learning_rate": 3e-3} | config)
    return SFTTrainer(policy[0], args, processing_class=policy[1], train_dataset=rows, **extra or {})


def length_reward(completions, **_):
    return [len(text) / 50 for text in completions]


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def same_weights(first, second):
    ours, theirs = load_file(first), load_file(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def picture(path, seed, size=96, **options):
    blotches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8))
    blotches.resize((size, size), Image.Resampling.BICUBIC).save(path, **options)
    return path.name


def inputs_of(**flags):
    settings = launch.start(load_settings("smoke", use_cpu=True, threads=1, **flags))
    return settings, load_inputs(settings)


def stopped_in_format_1(folder, **splits):
    (folder / "sft").mkdir(parents=True)
    (folder / "sft/result.json").write_text("{}")
    facts = {f"the content of --{name}": fingerprint(own) for name, own in splits.items()}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "facts": facts}))
    return folder


def classifier(folder, word="rain", labels=("ok", "toxic"), bias=-1.0):
    """It flags the texts that hold `word`: only that has an embedding, and attention spreads it evenly."""
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label=dict(enumerate(labels)))
    tokenizer = load_tokenizer("tiny:bert")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("LayerNorm.weight"))
        model.bert.embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids(word), 0] = 1
        attention = model.bert.encoder.layer[0].attention
        for layer in (attention.self.value, attention.output.dense, model.bert.pooler.dense):
            layer.weight.copy_(torch.eye(32))
        model.classifier.weight[-1, 0], model.classifier.bias[-1] = 5, bias
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder
