"""A vision-language policy through the commands, in 4 bits, and without this package."""

import json
import re
import shutil

import pytest
import torch
from files import read_lines
from peft import LoraConfig
from smoke_runs import SMOKE
from tiny_models import tiny_vlm
from tiny_trainers import length_reward, logged, one_rollout, ppo_trainer
from torch.testing import assert_close

from visp_trl import SarcasmGenerator
from visp_trl.cli import main
from visp_trl.jobs.disk_space import size_of
from visp_trl.policies.loading import export_policy, load_policy, policy_summary
from visp_trl.policies.lora import add_lora, merged
from visp_trl.policies.processor import Decoding
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor

LORA = {"peft_config": LoraConfig(r=2)}


@pytest.fixture(scope="module")
def vlm_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm") / "run"
    flags = ["--policy_model", "tiny:smolvlm", "--use_peft", "--freeze_image_encoder", "--temperature", "0.6"]
    main([*SMOKE, *flags, "--dataloader_num_workers", "1", "--output_dir", str(folder)])
    return folder


@pytest.mark.slow
def test_a_run_leaves_an_ordinary_transformers_folder(vlm_run, visp, posts):
    first = next(line for line in read_lines(vlm_run / "metrics.jsonl") if line["stage"] == "ppo")
    assert {"loss/ppo", "loss/ce", "loss/contrastive", "reward/dip"} <= first.keys() and abs(first["kl"]) < 1e-4
    assert "shuffled images" in json.loads((vlm_run / "report.json").read_text())["systems"]
    config = json.loads((vlm_run / "model/config.json").read_text())
    assert config["architectures"] == ["Idefics3ForConditionalGeneration"] and "visp_shared" not in str(config)
    settings = json.loads((vlm_run / "model/generation_config.json").read_text())
    assert (settings["temperature"], settings["top_k"], settings["use_cache"]) == (0.6, 0, True)
    card = (vlm_run / "model/README.md").read_text()
    assert "pipeline('image-text-to-text'" in card and "The target of sarcasm is the weather." in card
    flags = ["--image", posts[0]["image"], "--target", "rain", "--ocr", "", "--json"]
    assert len(json.loads(visp("generate", "--model", vlm_run / "model", *flags).out)["candidates"]) == 3


@pytest.mark.slow
def test_ppo_goes_on_from_another_runs_adapter(vlm_run, visp, tmp_path):
    reward = tmp_path / "letters.py"
    reward.write_text("def reward(completions, **_):\n    return [len(text) for text in completions]\n")
    flags = ["--sft_model", vlm_run / "sft", "--use_peft", "--ppo_learning_rate", 0, "--ppo_max_steps", 1]
    flags += ["--reward", reward, "--lora_export", "adapter", "--algorithm", "grpo"]
    visp(*SMOKE, *flags, "--output_dir", run := tmp_path / "run")
    assert "loss/grpo" in read_lines(run / "metrics.jsonl")[0]
    assert_close(*(load_policy(folder).state_dict() for folder in (vlm_run / "sft", run / "model")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy_model", "tiny:smolvlm", "--text_model", "tiny:t5"], "--text_model"),
        (["--policy_model", "tiny:smolvlm", "--fusion", "cls"], "--fusion"),
        (["--policy_model", "tiny:bart"], "is a bart model"),
        (["--policy_model", "tiny:smolvlm", "--load_in_4bit"], "needs --use_peft"),
        (["--use_peft", "--load_in_4bit"], "is for a --policy_model"),
    ],
)
def test_a_mistake_is_found_before_training(refused, tmp_path, flags, message):
    assert message in refused(*SMOKE, *flags, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "as_adapter"), [("smolvlm", False), ("smolvlm", True), ("qwen-vl", False), ("gemma3", False)]
)
def test_the_cards_example_writes_our_comment_without_this_package(
    name, as_adapter, posts, tmp_path, monkeypatch, capsys
):
    policy = VLMPolicy.from_base(str(shutil.copytree(tiny_vlm(name)[0].stock.name_or_path, tmp_path / "base")))
    policy.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    processor = VLMProcessor.for_model(policy, max_new_tokens=8, extractors={}, decoding=Decoding("greedy"))
    trainer = ppo_trainer(
        tmp_path / "ppo", posts, length_reward, (policy, processor), LORA, learning_rate=0.05, estimator="gae"
    )
    trainer.train()
    trainer.save_model()
    export_policy(tmp_path / "ppo", tmp_path / "path/to/model", processor, as_adapter)
    monkeypatch.chdir(tmp_path)
    shutil.copy(posts[0]["image"], "photo.jpg")
    expected = SarcasmGenerator(trainer.policy, processor, precision="no")("photo.jpg", "the weather")
    code = policy_summary(tmp_path / "path/to/model").stock_usage
    assert set(re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE)) <= {"json", "peft", "transformers"}
    assert str(tmp_path) not in code
    capsys.readouterr()
    exec(code, {})
    assert capsys.readouterr().out == f"{expected}\n"


def test_under_lora_the_base_is_held_once_in_the_runs_precision(posts, tmp_path):
    policy = VLMPolicy.from_base("tiny:smolvlm", precision="bf16")
    trainer = ppo_trainer(
        tmp_path, posts, length_reward, (policy, VLMProcessor.for_model(policy, max_new_tokens=6)), LORA, bf16=True
    )
    trainer.train()
    kinds = {("lora_" in name, weight.dtype) for name, weight in policy.named_parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert all("lora_" in name for name in trainer.reference.weights)
    assert logged(trainer, "logprob_gap")[0] < 0.1


@pytest.mark.slow
def test_4_bits_with_checkpointing_and_the_shared_prompt(posts, tmp_path):
    base = tiny_vlm()[0].stock
    base.config.text_config.update({"hidden_size": 64, "head_dim": 16})  # a whole block of the quantiser
    type(base)(base.config).save_pretrained(tmp_path / "base")
    tiny_vlm()[1].chat.processor.save_pretrained(tmp_path / "base")

    def trained(recompute):
        policy = VLMPolicy.from_base(str(tmp_path / "base"), load_in_4bit=True, device=torch.device("cpu"))
        pair = policy, VLMProcessor.for_model(policy, max_new_tokens=6)
        options = {"activation_checkpointing": recompute, "learning_rate": 0.02}
        trainer = ppo_trainer(tmp_path / "ppo", posts, length_reward, pair, LORA, **options)
        trainer.train()
        return trainer

    plain, trainer = trained(False), trained(True)
    assert trainer.policy.decoder.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert logged(trainer, "logprob_gap")[0] < 1e-3 and logged(trainer, "grad_norm")[0] > 0
    assert logged(trainer, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-3)
    assert (
        size_of(VLMPolicy.from_base(str(tmp_path / "base"), load_in_4bit=True)).exported
        == size_of(type(base)(base.config)).stored
    )
    trainer.save_model()
    inputs = one_rollout(trainer, posts[:2]).model_inputs
    export_policy(tmp_path / "ppo", tmp_path / "model", trainer.processing_class, as_adapter=False)
    assert "quantization_config" not in (tmp_path / "model/config.json").read_text()
    for folder in ("ppo", "model"):
        assert_close(
            load_policy(tmp_path / folder)(**inputs).logprobs, trainer.model(**inputs).logprobs, atol=0.02, rtol=0
        )


def test_a_merged_adapter_survives_bf16(tmp_path):
    """Published weights are exact in bf16, and an adapter moves them by far less than one of its steps."""
    base = tiny_vlm()[0].bfloat16().float()
    before = base.decoder.layers[0].mlp.up_proj.weight.clone()
    model = add_lora(base, LoraConfig(r=2))
    layer = base.decoder.layers[0].mlp.up_proj
    layer.lora_A["default"].weight.data.fill_(0.005)
    layer.lora_B["default"].weight.data.fill_(0.005)
    merged(model).save_pretrained(tmp_path)
    moved = base.decoder.layers[0].mlp.up_proj.weight - before
    first, again = (VLMPolicy.from_pretrained(tmp_path, "bf16").decoder.layers[0].mlp.up_proj.weight for _ in range(2))
    assert first.dtype == torch.bfloat16 and torch.equal(first, again)
    large = before.abs() > 0.125
    assert torch.equal((before + moved).bfloat16().float()[large], before[large])
    assert (first.float() - before)[large].mean().item() == pytest.approx(moved.mean().item(), rel=0.25)
