"""The model that comes with the package, and the tool that puts it there."""

import bundle_model
import pytest
import torch
from safetensors.torch import load_file

from visp_trl import SarcasmGenerator, UserError, load_settings
from visp_trl.models import pretrained
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import base_models
from visp_trl.scoring.ranker import saved_rewards
from visp_trl.scoring.toxicity_filter import withholds
from visp_trl.storage import read_json


def test_witty_is_small_and_is_the_presets_model():
    folder, preset = local_folder("bundled:witty"), load_settings("witty")
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= 12_000_000
    assert [entry.name for entry in saved_rewards(folder)] == preset.ranker and withholds(folder)
    (base,) = base_models(folder)
    assert base_models(folder / "ranker/0") == [base]
    assert HubId.parse(base).repo == preset.policy_model and HubId.parse(base).revision
    processor = read_json(folder / "visp_processor.json")
    assert processor["extractors"] == {"caption": preset.caption_extractor} and processor["tokenizer_of"] == base


def test_an_unknown_name_is_told_the_known_ones():
    with pytest.raises(UserError, match="which has bundled:witty"):
        SarcasmGenerator.from_pretrained("bundled:../presets")


@pytest.mark.slow
def test_a_bundled_model_answers_as_its_run_does(visp, tmp_path, monkeypatch):
    flags = ["--config", "witty", "--policy_model", "tiny:llama", "--lora_top_layers", 1, "--withhold_toxic", "false"]
    flags += ["--sft_max_steps", 1, "--ppo_max_steps", 0, "--k", 2, "--max_new_tokens", 4, "--report_posts", 2]
    visp("train", *flags, "--use_cpu", "--threads", 1, "--mixed_precision", "no", "--output_dir", tmp_path / "run")
    for module in (bundle_model, pretrained):
        monkeypatch.setattr(module, "BUNDLED_FOLDER", tmp_path / "trained")
    bundle_model.main([str(tmp_path / "run/model"), "mine", "--command", "visp train", "--commit", "abc"])
    assert not list((tmp_path / "trained").rglob("tokenizer*"))
    weights = load_file(tmp_path / "trained/mine/ranker/0/adapter_model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}

    models = [
        SarcasmGenerator.from_pretrained(name, precision="no") for name in (tmp_path / "run/model", "bundled:mine")
    ]
    whole, bundled = (model.candidates(caption="A bus.", seed=0) for model in models)
    assert [one.text for one in bundled] == [one.text for one in whole] and len(whole) == 2
    assert [one.score for one in bundled] == pytest.approx([one.score for one in whole], abs=0.02)
