"""A mistake in the flags of `visp train` is refused before anything is trained or written."""

from pathlib import Path

import pytest
from smoke_runs import SMOKE

from visp_trl.data.demo import demo_folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ppo_max_step", 3], "Did you mean --ppo_max_steps?"),
        (["--ppo_k", 0], "--ppo_k is '0'"),
        (["--fusion", "early"], "'cls', 'tokens' or 'none'"),
        (["--config", "smok"], "Did you mean smoke?"),
        (["--data", "nowhere.csv"], "nowhere.csv does not exist"),
        (["--data", "POSTS"], "--reward_data"),
        (["--data", "POSTS", "--columns", "text=comment"], "no `comment` column"),
        (["--reward", "dpi"], "There is no reward `dpi`"),
        (["--ranker", "needs_text.py"], "cannot rank completions"),
        (["--text_model", "nobody/bart"], "Cannot load the model `nobody/bart`"),
        (["--text_model", "tiny:bert"], "must be an encoder-decoder"),
        (["--image_encoder", "tiny:bart"], "must be a ViLT, a ViT or a SigLIP"),
        (["--dip_image_model", "tiny:bert"], "must be a ViT"),
        (["--sft_model", "nowhere"], "nowhere is not a folder"),
        (["--judge", "nobody/judge"], "nobody/judge"),
        (["--ocr_extractor", "tesseract"], "easyocr or rapidocr"),
        (["--max_new_tokens", 999], "300 positions"),
        (["--use_peft", "--lora_target_modules", "query"], "q_proj"),
        (["--report_to", "tensorbored"], "tensorboard"),
        (["--policy_model", "tiny:smolvlm", "--fusion", "cls"], "--fusion has no meaning"),
        (["--aux_loss", "needs_text.py"], "must define `loss(rollout, outputs)`"),
        (["--algorithm", "grpo", "--ppo_k", 1], "2 or more"),
        (["--push_to_hub"], "--hub_model_id"),
        (["--push_to_hub", "--hub_model_id", "a/b"], "hf auth login"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_a_mistake_is_found_before_training(refused, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("needs_text.py").write_text("def reward(completions, text, **kwargs):\n    return [0] * len(text)")
    flags = [demo_folder() / "posts.jsonl" if flag == "POSTS" else flag for flag in flags]
    assert message in refused(*SMOKE, *flags)
    assert not Path("runs").exists()
