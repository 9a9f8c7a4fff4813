"""A text-only model learns from described scenes, reads photos through their captions, and is ranked on its base."""

import json
import shlex

import pytest
from files import read_lines, write_lines
from safetensors.torch import load_file

from visp_trl import SarcasmGenerator, UserError
from visp_trl.context import extraction
from visp_trl.data.examples import read_examples
from visp_trl.data.splits import split_rows

CAPTIONER = "smolvlm:lab/captioner?prompt=Say what is odd."
MACHINE = ["--use_cpu", "--threads", 1, "--mixed_precision", "no"]
WRITER = ["train", "--config", "photos", "--policy_model", "tiny:llama", "--withhold_toxic", "false", *MACHINE]
WRITER += ["--sft_max_steps", 2, "--max_new_tokens", 4, "--max_prompt_length", 256, "--k", 3]


def scenes_table(path):
    rows = [{"caption": f"bus {n // 2}", "target": f"seat {n}", "text": f"joke {n}"} for n in range(40)]
    return write_lines(path, rows)


def test_a_table_of_captions_is_split_by_scene(tmp_path):
    table = scenes_table(tmp_path / "scenes.jsonl")
    rows = split_rows(read_examples(table, fields=["target"], any_images=True), seed=0)
    assert len({(row["caption"], row["split"]) for row in rows}) == 20 and len({row["split"] for row in rows}) == 3
    with pytest.raises(UserError, match="image"):
        read_examples(table)
    with pytest.raises(UserError, match="`caption` is empty"):
        read_examples(write_lines(table, [*read_lines(table), {"target": "it", "text": "no"}]), any_images=True)


def test_a_caption_that_the_prompt_would_not_show_is_refused(refused, tmp_path):
    flags = ["--data", scenes_table(tmp_path / "scenes.jsonl"), "--written_set", "none", "--reward", "variety"]
    assert "the prompt shows no caption" in refused(*WRITER, *flags, "--output_dir", tmp_path / "run")


@pytest.mark.slow
def test_a_table_of_captions_trains_and_the_next_command_runs(visp, tmp_path):
    flags = ["--data", scenes_table(tmp_path / "scenes.jsonl"), "--written_set", "none", "--prompt_parts", "caption"]
    printed = visp(*WRITER, *flags, "--k", 1, "--reward", "--output_dir", tmp_path / "run").out
    _, *command = shlex.split(printed.partition("Next:")[2])
    assert command[-2] == "--caption" and command[-1].startswith("bus") and visp(*command).out


@pytest.mark.slow
def test_a_writer_learns_from_scenes_and_shares_its_base_with_a_tuned_reward(visp, posts, tmp_path, monkeypatch):
    specs = set()

    def captioner(part, spec, *_):
        specs.add(spec)
        return lambda images: ["rain on a road"] * len(images)

    monkeypatch.setattr(extraction, "_build", captioner)
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    ratings = [
        {"image": post["image"], "text": text, "rating": rating}
        for post in posts[:10]
        for rating, text in enumerate(["rain", "so nice", "great day"])
    ]
    top = ["--caption_extractor", CAPTIONER, "--lora_top_layers", 1, "--lora_r", 2]
    reward, run = tmp_path / "reward", tmp_path / "run"
    flags = ["--data", write_lines(tmp_path / "rated.jsonl", ratings), "--model", "tiny:llama", *top, *MACHINE]
    visp("train-reward", *flags, "--num_train_epochs", 2, "--output_dir", reward)
    flags = ["--written_set", "witty", "--prompt_parts", "caption", "--lora_export", "adapter", "--reward", reward]
    flags += ["--algorithm", "grpo", "--ppo_max_steps", 1, "--ppo_k", 2, "--ppo_per_device_train_batch_size", 2]
    visp(*WRITER, *top, *flags, "--output_dir", run)
    assert any("loss/grpo" in line for line in read_lines(run / "metrics.jsonl"))
    for folder in (run / "model", run / "model/ranker/0"):
        (weights,) = map(load_file, folder.glob("*.safetensors"))
        assert len({name.split(".layers.")[1][0] for name in weights if "lora_" in name}) == 1
        assert any(weight.any() for name, weight in weights.items() if "lora_B" in name)

    specs.clear()
    command = ["generate", "--model", run / "model", "--image", posts[11]["image"], "--json", "--seed", 0, *MACHINE]
    from_photo = json.loads(visp(*command).out)
    assert specs == {CAPTIONER} and len({entry["score"] for entry in from_photo["candidates"]}) == 3
    assert json.loads(visp(*command, "--caption", "rain on a road").out) == from_photo
    assert json.loads(visp(*command, "--caption", "a cat").out) != from_photo
    generator = SarcasmGenerator.from_pretrained(run / "model", device="cpu", precision="no")
    ranker = generator.ranker.rewards[0].function.scorer.policy
    assert generator.model.lm_head.weight.data_ptr() == ranker.lm_head.weight.data_ptr()
