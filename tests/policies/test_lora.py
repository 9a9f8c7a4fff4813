"""LoRA adapters are saved, resumed and exported with all their trained parts."""

import shutil
import signal

import pytest
from faults import run_with_fault
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from smoke_runs import SMOKE
from tiny_models import tiny_policy
from tiny_trainers import length_reward, one_rollout, ppo_trainer
from torch.testing import assert_close

from visp_trl import SarcasmGenerator, VispModel

LORA = ["--use_peft", "--lora_r", 2, "--lora_target_modules", "q_proj", "v_proj", "--ppo_estimator", "gae"]


@pytest.mark.slow
@pytest.mark.parametrize(("text", "frozen"), [("bart", True), ("bart", False), ("t5", True)])
def test_an_adapter_comes_back_with_its_projection_and_value_head(tmp_path, posts, text, frozen):
    policy = tiny_policy(text, frozen=frozen)
    trainer = ppo_trainer(
        tmp_path, posts, length_reward, policy, {"peft_config": LoraConfig(r=2)}, estimator="gae", learning_rate=0.02
    )
    trainer.train()
    trainer.save_model()
    trained = {"lora_", "image_projection", "value_head", *([] if frozen else ["image_encoder"])}
    for names in (trainer.reference.weights, load_file(tmp_path / "adapter_model.safetensors")):
        assert all(any(part in name for part in trained) for name in names)
        assert all(any(part in name for name in names) for part in trained)

    inputs = {**policy[1](posts[:2]), "candidates": one_rollout(trainer, posts[:2]).candidates}
    expected = trainer.model(**inputs)
    assert expected.values.abs().max() > 0
    assert (expected.logprobs - tiny_policy(text, frozen=frozen)[0](**inputs).logprobs).abs().max() > 0.01
    assert_close(dict(VispModel.from_pretrained(tmp_path)(**inputs)), dict(expected), atol=1e-4, rtol=0)
    base = tiny_policy(text, frozen=frozen)[0]
    base.set_value_head(True)
    assert_close(dict(PeftModel.from_pretrained(base, tmp_path)(**inputs)), dict(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_lora_run_resumes_and_exports_either_way(visp, tmp_path, posts):
    merged, adapter = tmp_path / "merged", tmp_path / "adapter"
    visp(*SMOKE, *LORA, "--output_dir", merged)
    command = [*SMOKE, *LORA, "--lora_export", "adapter", "--ppo_save_steps", 2, "--output_dir", adapter]
    assert run_with_fault(command, tmp_path / "log", signal.SIGKILL, "step", "ppo", 3) == -signal.SIGKILL
    visp(*command)
    trained = load_file(merged / "ppo/adapter_model.safetensors")
    without_head = {name: weight for name, weight in trained.items() if "value_head" not in name}
    assert_close(load_file(adapter / "model/adapter_model.safetensors"), without_head, atol=0, rtol=0)
    assert not (adapter / "model/model.safetensors").exists() and not (merged / "model/adapter_config.json").exists()
    shutil.rmtree(adapter / "sft")
    written = [
        SarcasmGenerator.from_pretrained(folder / "model").batch(posts[:2], seed=0) for folder in (merged, adapter)
    ]
    assert written[0] == written[1]
