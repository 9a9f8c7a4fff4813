"""`visp ablations` trains each case, sharing the stages that cases have in common."""

import json
from types import SimpleNamespace

import pytest
from files import read_lines, same_weights, write_lines
from smoke_runs import SMOKE

from visp_trl import UserError, load_settings
from visp_trl.data.demo import demo_folder
from visp_trl.data.task import Task
from visp_trl.experiments import ablations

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
SFT_ALONE = ["--sft_max_steps", 1, "--ppo_max_steps", 0, "--max_new_tokens", 4, "--k", 5]


@pytest.fixture
def command(posts, tmp_path):
    rows = [{name: cell for name, cell in row.items() if name != "split"} for row in posts[:30]]
    rows = [row | {"caption": "a picture", "objects": ["sign"]} for row in rows]
    data = ["--data", write_lines(tmp_path / "data.jsonl", rows), "--reward_data", demo_folder() / "labelled.jsonl"]
    return ["ablations", *SMOKE[1:], *SHORT, *data, "--output_dir", tmp_path / "study"]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_users_cases_share_stages_and_candidates(visp, command, tmp_path):
    (tmp_path / "long.py").write_text("def reward(completions, **_):\n    return list(map(len, completions))\n")
    parts = {
        "ranker": {
            "long": {"ranker": str(tmp_path / "long.py")},
            "short": {"ranker": [f"{tmp_path / 'long.py'}=-1"]},
            "logit": {"ranker": "dip_logit"},
        },
        "length": {name: {"controls": "length", "length": name, "ppo_max_steps": 0} for name in ("short", "long")},
    }
    no_ppo = {"ppo_max_steps": 0, "ranker": "variety"}
    parts["reward"] = {name: no_ppo | {"reward": name} for name in ("coverage", "variety")}
    (tmp_path / "cases.yaml").write_text(json.dumps(parts))
    log = visp(*command, "--cases_file", tmp_path / "cases.yaml").err
    assert [log.count(line) for line in ("Training DIP", "Supervised fine-tuning", "PPO against")] == [1, 2, 1]
    run = tmp_path / "study/seed-42/ppo"
    (drawn,) = (json.loads(path.read_text())["comments"]["texts"] for path in run.glob("candidates-*"))
    groups = [drawn[start : start + 5] for start in range(0, len(drawn), 5)]
    chosen = [[line["prediction"] for line in read_lines(path)] for path in run.glob("predictions-*")]
    assert len(chosen) == 3
    assert [max(group, key=len) for group in groups] in chosen and [min(group, key=len) for group in groups] in chosen
    assert len(list((tmp_path / "study/seed-42/sft,controls-length").glob("candidates-*"))) == 2
    assert len(list((tmp_path / "study/seed-42/sft").glob("predictions-*"))) == 1


@pytest.mark.slow
def test_no_case_is_ranked_with_the_answer_key(visp, refused, posts, tmp_path):
    key = tmp_path / "key.py"
    key.write_text("def reward(completions, answer, **_):\n    return [len(text) for text in completions]\n")
    rows = [row | {"answer": "3", "split": "test" if at < 2 else "train"} for at, row in enumerate(posts[:10])]
    command = [
        "ablations",
        *SMOKE[1:],
        *SFT_ALONE,
        "--reward",
        key,
        "--cases_file",
        tmp_path / "cases.yaml",
    ]
    command += ["--data", write_lines(tmp_path / "data.jsonl", rows), "--output_dir", tmp_path / "study"]
    (tmp_path / "cases.yaml").write_text(json.dumps({"k": {"one": {"k": 1}, "named": {"ranker": [str(key)]}}}))
    assert "cannot rank completions" in refused(*command) and not (tmp_path / "study").exists()
    (tmp_path / "cases.yaml").write_text("k: {one: {k: 1}, five: {}}")
    visp(*command)
    single, five = map(read_lines, (tmp_path / "study/seed-42/sft").glob("predictions-*"))
    assert single == five


@pytest.mark.slow
def test_equal_weights_show_no_effect_and_no_case_is_lost(visp, posts, tmp_path):
    reward = tmp_path / "long.py"
    reward.write_text("def reward(completions, **_):\n    return list(map(len, completions))\n")
    parts = {"reward": {"long": {}, "short": {"reward": [f"{reward}=-1"]}}, "k": {"one": {"k": 1}, "five": {}}}
    (tmp_path / "cases.yaml").write_text(json.dumps(parts))
    rows = [row | {"split": "test" if at < 4 else "train"} for at, row in enumerate(posts[:12])]
    command = ["ablations", *SMOKE[1:], *SFT_ALONE, "--reward", reward]
    command += ["--data", write_lines(tmp_path / "data.jsonl", rows), "--output_dir", tmp_path / "study"]

    def report(*cases):
        visp(*command, "--cases_file", tmp_path / "cases.yaml", "--cases", *cases)
        return json.loads((tmp_path / "study/ablations.json").read_text())

    first = report("reward")["parts"]["reward"]
    assert {bound for difference in first["short"]["differences"].values() for bound in difference["interval"]} == {0}
    report("k")
    again = report("k:five")["parts"]
    assert list(again) == ["reward", "k"] and again["reward"] == first and again["k"]["five"]["against"] == "one"

    reward.write_text(f"{reward.read_text()}# changed\n")
    changed = report("k:five", "--overwrite_output_dir")
    assert (
        list(changed["parts"]) == ["k"]
        and changed["not_compared"]["reward"]["short"]["metrics"] == first["short"]["metrics"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold parts"),
        ("a: [x, y]", "must hold parts"),
        ("a: {x: 3}", "a:x: a case is settings"),
        ("a: {x: {ppo_kk: 3}}", "a:x: There is no setting `ppo_kk`"),
        ("a: {x: {k: many}}", "a:x: --k is 'many'"),
        ("a: {x: {seed: 3}}", "all cases share `seed`"),
        ("a: {x: , y: {ranker: consensos}}", "There is no reward `consensos`"),
        ("a: {x: , y: {length: short}}", "--controls length"),
        ("a: {x: , y: {sft_max_steps: 0, ppo_max_steps: 0}}", "nothing to train"),
    ],
)
def test_a_wrong_case_is_refused_before_any_training(refused, command, tmp_path, text, message):
    (tmp_path / "cases.yaml").write_text(text)
    assert message in refused(*command, "--cases_file", tmp_path / "cases.yaml")
    assert not (tmp_path / "study").exists()


def test_an_earlier_case_does_not_take_up_a_policy_that_replaced_its_own(tmp_path):
    for seed in (1, 2, 3):
        (tmp_path / f"{seed}/ppo").mkdir(parents=True)
        (tmp_path / f"{seed}/ppo/result.json").write_text(json.dumps({"seconds": seed}))
    study = SimpleNamespace(policy_folder=lambda _, seed: tmp_path / f"{seed}/ppo", trained={tmp_path / "3"})
    entry = {"changes": {}, "seeds": list("1234"), "stages": {seed: {"seconds": 1} for seed in "1234"}}
    assert list(ablations._kept_models(study, entry)) == [1, 3]  # this command has checked the third's settings


def study_in(folder, **flags):
    settings = load_settings("smoke", output_dir=folder, use_cpu=True, threads=1, **flags)
    return ablations.Ablations(settings, {"p": {"usual": {}}})


def test_a_refused_command_leaves_the_split(tmp_path, monkeypatch):
    def with_other_data(*_):
        table.write_text("other rows")
        raise UserError("The data has changed.")

    (table := tmp_path / "split.jsonl").write_text("the study's rows")
    monkeypatch.setattr(ablations, "Plan", lambda *_: SimpleNamespace(task=Task()))
    monkeypatch.setattr(ablations, "Study", with_other_data)
    with pytest.raises(UserError, match="has changed"):
        study_in(tmp_path).run()
    assert table.read_text() == "the study's rows"


def test_a_case_is_not_exported_with_another_decoding_than_its_figures_had(tmp_path):
    study = study_in(tmp_path, k=2)
    study.job.write_record(parts={"p": {"usual": {"intervals": {}}}}, cases={"p": {"usual": {}}}, settings={"k": 8})
    with pytest.raises(UserError, match="--k: was 8, now 2"):
        study.export("p:usual")
