"""A setting that the user gives takes effect, or is refused."""

import pytest
from smoke_runs import SMOKE

from visp_trl import UserError, load_settings
from visp_trl.pipeline.idle_settings import Table, idle_in_run, refuse_idle, with_given_epochs
from visp_trl.settings.loading import presets, to_yaml


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(config, table=Table(), **flags):  # noqa: B008
    settings = with_given_epochs(load_settings(config, **flags))
    refuse_idle(settings, (settings, idle_in_run(settings, table)))
    return settings


@pytest.mark.parametrize(
    ("config", "idle", "others", "remedy"),
    [
        ("photos", {"algorithm": "dpo"}, {}, {"ppo_max_steps": 5}),
        ("photos", {"aux_loss": "mine.py"}, {}, {"ppo_num_train_epochs": 1}),
        ("paper", {"sft_learning_rate": 0.1}, {}, {"sft_max_steps": 5}),
        ("smoke", {"temperature": 0.5}, {"decoding": "greedy"}, {"decoding": "sample"}),
        ("smoke", {"lora_r": 16}, {}, {"use_peft": True}),
        ("smoke", {"ppo_clip_range": 0.1}, {"algorithm": "dpo"}, {"algorithm": "grpo"}),
        ("smoke", {"ppo_kl_coef": 0.1}, {"algorithm": "best_of_n"}, {"algorithm": "dpo"}),
        ("vlm", {"ppo_whiten_advantages": False}, {}, {"algorithm": "ppo"}),
        ("smoke", {"ppo_gamma": 0.9}, {}, {"ppo_estimator": "gae"}),
        ("best", {"ppo_contrastive_temperature": 1}, {}, {"ppo_contrastive_weight": 1}),
        ("smoke", {"sft_warmup_steps": 5}, {"sft_lr_scheduler_type": "constant"}, {"sft_lr_scheduler_type": "cosine"}),
        ("smoke", {"sft_eval_steps": 5}, {"sft_metric_for_best_model": "loss"}, {"sft_save_steps": 5}),
        ("smoke", {"dip_learning_rate": 0.1}, {"reward": "variety"}, {"ranker": "dip"}),
        ("smoke", {"max_image_tokens": 64}, {}, {"policy_model": "tiny:qwen-vl"}),
        ("smoke", {"freeze_image_encoder": True}, {"fusion": "none"}, {"fusion": "cls"}),
        ("vlm", {"vilt_tokenizer": "tiny:bert"}, {}, {"policy_model": None}),
        ("smoke", {"caption_extractor": "blip"}, {}, {"prompt_template": "Mock {caption}."}),
        ("smoke", {"prompt_parts": ["ocr"]}, {"prompt_template": "Mock it."}, {"prompt_template": "Mock {ocr}."}),
        ("smoke", {"toxicity_model": "mine"}, {}, {"withhold_toxic": True}),
        ("smoke", {"hub_model_id": "me/model"}, {}, {"push_to_hub": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_an_idle_setting_is_refused_until_it_has_an_effect(config, idle, others, remedy):
    with pytest.raises(UserError, match=rf"^--{next(iter(idle))} would have no effect: [^\n]*$"):
        check(config, **idle, **others)
    check(config, **idle, **others | remedy)


def test_the_table_can_make_a_setting_idle():
    with pytest.raises(UserError, match="--ppo_temperature would have no effect"):
        check("smoke", Table(has_pairs=True), algorithm="dpo", ppo_temperature=0.5)
    with pytest.raises(UserError, match="--sft_learning_rate would have no effect"):
        check("smoke", Table(has_references=False), sft_learning_rate=0.5)


def test_a_saved_model_keeps_its_own_settings(run):
    check("smoke", sft_model=run / "sft", max_new_tokens=20, sft_max_steps=6, text_model="tiny:bart")
    for name, value in {"sft_max_steps": 9, "controls": ["length"], "fusion": "tokens"}.items():
        with pytest.raises(UserError, match=f"--{name} would have no effect: --sft_model"):
            check("smoke", sft_model=run / "sft", **{name: value})


def test_presets_stored_configs_and_overruled_lines_are_no_wishes(tmp_path):
    path = tmp_path / "mine.yaml"
    for preset in presets():
        path.write_text(to_yaml(check(preset)))
        assert check(path, output_dir=f"runs/{preset}") == load_settings(preset)
    path.write_text("use_peft: true\nlora_r: 4\nalgorithm: grpo\nppo_clip_range: 0.1")
    assert not check(path, use_peft=False, algorithm="dpo").use_peft
    assert check("smoke", algorithm="grpo", ppo_max_steps=0).ppo.skipped
    path.write_text("lora_r: 4")
    with pytest.raises(UserError, match="--lora_r"):
        check(path)


def test_a_users_epochs_beat_a_presets_steps(run):
    assert check("cpu", ppo_num_train_epochs=2).ppo.max_steps == -1
    assert check("cpu", ppo_num_train_epochs=0).ppo.skipped
    assert check("cpu", ppo_num_train_epochs=2, ppo_max_steps=7).ppo.max_steps == 7
    # That run was started with these values, so its command still resumes it.
    assert check("smoke", output_dir=run, ppo_num_train_epochs=1, lora_r=16).ppo.max_steps == 4


def test_each_command_that_trains_refuses_before_it_writes(refused, run, tmp_path):
    for command in (SMOKE, ["ablations", *SMOKE[1:], "--cases", "f"], ["adversarial", "--start", run]):
        assert "--lora_r would have no effect" in refused(*command, "--lora_r", 4, "--output_dir", "out")
    assert "--validation_posts would" in refused("train-dip", *SMOKE[1:], "--validation_posts", 4)
    assert not list(tmp_path.iterdir())
