import json

import pytest
from helpers import SMOKE, read_lines, same_weights, write_lines

from visp_trl.data.demo import demo_folder

SHORT = [
    "--sft_max_steps",
    1,
    "--dip_max_steps",
    1,
    "--ppo_max_steps",
    2,
    "--max_new_tokens",
    4,
    "--ppo_k",
    5,
    "--k",
    5,
]


@pytest.fixture
def command(posts, tmp_path):
    rows = [{name: cell for name, cell in row.items() if name != "split"} for row in posts[:30]]
    rows = [row | {"caption": "a picture", "objects": ["sign"]} for row in rows]
    data = ["--data", write_lines(tmp_path / "data.jsonl", rows), "--reward_data", demo_folder() / "labelled.jsonl"]
    return ["ablations", *SMOKE[1:], *SHORT, *data, "--output_dir", tmp_path / "study"]


def test_all_six_parts_run_and_share_their_stages(visp, command, tmp_path):
    log = visp(*command).err
    report = json.loads((tmp_path / "study/ablations.json").read_text())
    parts, runs = report["parts"], tmp_path / "study/seed-42"
    assert {part: len(cases) for part, cases in parts.items()} == {"a": 7, "b": 4, "c": 3, "d": 4, "e": 2, "f": 2}
    # Seven prompts and one policy with no image; 22 cases, of which six repeat another's training.
    assert [log.count(line) for line in ("Training DIP", "Supervised fine-tuning", "PPO against")] == [1, 8, 16]
    assert parts["c"]["5,5"]["metrics"] == parts["d"]["0.5"]["metrics"] == parts["f"]["with"]["metrics"]
    assert parts["c"]["5,5"]["differences"]["dip"]["difference"] > 0
    assert set(report["floors"]) == {"echo", "template", "nearest"}

    def logged(run):
        return read_lines(runs / run / "metrics.jsonl")[0]

    ce_alone = logged("ppo,ppo_contrastive_weight-0.0,ppo_k-1,ppo_weight-0.0")
    assert ce_alone["loss"] == pytest.approx(ce_alone["loss/ce"], abs=1e-3)
    assert [logged(f"ppo,ppo_contrastive_weight-0.0{ramp}")["ppo_weight"] for ramp in ("", ",ppo_ramp-0.0")] == [0, 1]
    assert json.loads((runs / "ppo,fusion-none/ppo/config.json").read_text())["fusion"] == "none"
    prompt = json.loads((runs / "sft,prompt_parts-ocr+objects/sft/visp_processor.json").read_text())
    assert list(prompt["extractors"]) == ["ocr", "objects"]


def test_a_study_grows_by_seeds_on_one_split(visp, refused, command, tmp_path):
    visp(*command, "--cases", "c:5,1")
    log = visp(*command, "--cases", "c:5,1", "c:5,5", "--seeds", 42, 7).err
    assert [log.count(line) for line in ("Training DIP", "Supervised fine-tuning", "PPO against")] == [0, 1, 1]
    runs = [tmp_path / f"study/seed-{seed}/ppo" for seed in (42, 7)]
    assert not same_weights(*(run / "ppo/model.safetensors" for run in runs))
    first, second = ([line["id"] for line in read_lines(run / "predictions-test-k1.jsonl")] for run in runs)
    assert first == second
    case = json.loads((tmp_path / "study/ablations.json").read_text())["parts"]["c"]["5,5"]
    assert case["metrics"]["dip"] == pytest.approx((case["seeds"]["42"]["dip"] + case["seeds"]["7"]["dip"]) / 2)
    assert "--sft_max_steps: was 1, now 2" in refused(*command, "--cases", "f", "--sft_max_steps", 2)
    assert "There is no case `g`" in refused(*command, "--cases", "g")
