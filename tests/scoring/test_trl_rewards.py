"""TRL's rewards run here, and ours run in TRL."""

import asyncio
import sys
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from PIL import Image
from pytest import approx
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    TrainerState,
)

from visp_trl import UserError, load_rewards
from visp_trl.models.pretrained import locate
from visp_trl.scoring import registry
from visp_trl.scoring.reward import RuleReward
from visp_trl.scoring.weighted_sum import WeightedSum


def score(rewards, rows, texts, **options):
    return WeightedSum.of(rewards).score(rows, [""] * len(rows), texts, None, **options)


def test_async_rewards_wait_together_on_one_loop():
    meeting, loops = asyncio.Barrier(2), set()

    async def meets(completions, **_):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(meeting.wait(), 30)
        return [len(text) for text in completions]

    async def in_a_notebook():
        return score([meets, meets], [{}], ["a", "bb"]).total

    assert score([meets, meets], [{}], ["abc"]).total == [6]
    assert asyncio.run(in_a_notebook()) == [2, 4]
    assert len(loops) == 1


def test_an_async_reward_that_raises_is_named_with_its_sample():
    async def mine(completions, **_):
        return [1 / len(text) for text in completions]

    with pytest.raises(UserError, match=r"`mine` raised ZeroDivisionError.*the completion ''"):
        score(mine, [{}], ["a", ""])


def test_a_reward_gets_the_trainers_state_and_its_logs_come_back():
    def logs(completions, trainer_state, log_metric, log_extra, **_):
        log_metric("batch", len(completions))
        log_extra("shouted", [text.upper() for text in completions])
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    texts = [f"a{index}" for index in range(140)]  # more than one call
    scores = score(logs, [{}] * 70, texts, trainer_state=TrainerState(global_step=3, max_steps=4))
    assert scores.total == [0.75] * 140
    assert scores.metrics == {"batch": 70}
    assert scores.extras == {"shouted": [f"A{index}" for index in range(140)]}
    assert score(logs, [{}], ["a"]).total == [0]


def test_each_reward_file_imports_its_own_siblings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for value in (1, 2):
        folder = tmp_path / str(value)
        folder.mkdir()
        (folder / "reward_helper.py").write_text(f"VALUE = {value}")
        (folder / f"late_helper_{value}.py").write_text("VALUE = 10")
        (folder / "mine.py").write_text(
            "from reward_helper import VALUE\n"
            f"def reward(**_):\n    import late_helper_{value} as late\n    return [VALUE + late.VALUE]"
        )
    mix = load_rewards([str(tmp_path / "1/mine.py"), str(tmp_path / "2/mine.py")])
    assert score(mix, [{}], ["x"]).parts == {"mine": [11], "mine_2": [12]}


@pytest.fixture(scope="module")
def every_reward(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label={0: "toxic", 1: "irony"})
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(locate("tiny:bert")).save_pretrained(folder)
    specs = ["dip", "dip_logit=0.5", "relevance:tiny:bert", "image_relevance:tiny:siglip", f"toxicity:{folder}"]
    rules = [name for name in registry.NAMES if issubclass(registry.reward_class(name), RuleReward)]
    return load_rewards([*specs, str(folder), *rules], dip=run / "reward", device=torch.device("cpu"))


@pytest.mark.parametrize("where", ["image", "images", "prompt", "undecoded"])
def test_pictures_and_messages_are_read_as_trl_passes_them(every_reward, posts, where):
    rows, texts = posts[:2], ["oh good, rain", "oh good", "late again", "so late again"]
    twice = [row for row in rows for _ in range(2)]
    pictures = [Image.open(row["image"]) for row in twice]
    shown = [[{"type": "image", "image": picture}] if where == "prompt" else [] for picture in pictures]
    arguments = {
        "prompts": [[{"role": "user", "content": [*images, {"type": "text", "text": "Comment."}]}] for images in shown],
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "target": [row["target"] for row in twice],
    }
    arguments |= {
        "image": {"image": pictures},
        "images": {"images": [[picture] for picture in pictures]},
        "undecoded": {"image": [{"bytes": None, "path": row["image"]} for row in twice]},
    }.get(where, {})
    expected = score(every_reward, [{"image": row["image"], "target": row["target"]} for row in rows], texts)
    for reward in every_reward.rewards:
        assert reward(**arguments) == approx(expected.parts[reward.name], abs=1e-5), reward.name
    assert every_reward(**arguments) == approx(expected.total, abs=1e-4)


def test_dip_refuses_a_row_of_two_pictures(every_reward, posts):
    with pytest.raises(UserError, match="only one"):
        every_reward.rewards[0](prompts=["a"], completions=["b"], images=[[posts[0]["image"]] * 2])


def test_every_built_in_reward_trains_in_trls_grpo_trainer(every_reward, posts, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(locate("tiny:bert"), extra_special_tokens={"image_token": "<image>"})
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    )
    processor = LlavaProcessor(
        CLIPImageProcessorPil(size=32, crop_size=32), tokenizer, 16, "full", template, num_additional_image_tokens=1
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=32, patch_size=16, **sizes),
        text_config=LlamaConfig(vocab_size=len(tokenizer), **sizes),
        image_token_index=tokenizer.image_token_id,
        vision_feature_select_strategy="full",
    )
    rows = [{"image": row["image"], "target": row["target"]} for row in posts[:2]]
    asked = [{"role": "user", "content": "Comment."}]
    dataset = Dataset.from_list([row | {"prompt": asked, "image": Image.open(row["image"])} for row in rows])
    seen = []

    def spy(completions, target, **_):
        seen.extend(zip(target, (messages[0]["content"] for messages in completions), strict=True))
        return [0.0] * len(completions)

    args = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        generation_kwargs={"suppress_tokens": [tokenizer.image_token_id]},
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    functions = [*every_reward.rewards, every_reward, spy]
    trainer = GRPOTrainer(
        LlavaForConditionalGeneration(config), functions, args, train_dataset=dataset, processing_class=processor
    )
    trainer.train()

    assert [target for target, _ in seen] == [row["target"] for row in rows for _ in range(2)]
    expected, logged = score(every_reward, rows, [text for _, text in seen]), trainer.state.log_history[0]
    for name, scores in (expected.parts | {"WeightedSum": expected.total}).items():
        assert logged[f"rewards/{name}/mean"] == approx(fmean(scores), abs=1e-4), name
