"""`visp ablations --recipe` runs the user's file, and shares SFT only between cases that give it the same."""

import csv
import json
import shutil

import pytest
from files import read_lines, same_weights, write_lines
from huggingface_hub import ModelCard
from smoke_runs import FAST_METRICS, SMOKE

from visp_trl import SarcasmGenerator
from visp_trl.cli import main

RECIPE = """
from dataclasses import dataclass

from transformers import EarlyStoppingCallback

from visp_trl import SFTTrainer, export_model, open_run, report_model, run_recipe, train_ppo, train_sft


@dataclass
class Options:
    letter: str = "a"
    rate: float = 1.0
    scale: float = 1.0
    rows: int = 0
    patience: int = 0


def job(settings, options):
    letter, scale = options.letter, options.scale

    def letters(completions, **_):
        return [text.count(letter) for text in completions]

    class Scaled(SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return scale * super().compute_loss(*args, **kwargs)

    settings.sft.learning_rate *= options.rate
    with open_run(settings, extra_rewards=[letters]) as run:
        del run.inputs.splits.train[: options.rows]
        callbacks = [EarlyStoppingCallback(options.patience)] if options.patience else []
        train_sft(run, callbacks=callbacks, trainer_class=SFTTrainer if scale == 1 else Scaled)
        train_ppo(run)
        export_model(run)
        report_model(run)


if __name__ == "__main__":
    run_recipe(job, options=Options)
"""
SHORT = ["--sft_max_steps", 1, "--ppo_max_steps", 1, "--max_new_tokens", 4, "--reward", "variety"]


def command_in(folder):
    files = ["--recipe", folder / "recipe.py", "--cases_file", folder / "cases.yaml", "--data", folder / "data.jsonl"]
    return ["ablations", *SMOKE[1:], *SHORT, *files, "--output_dir", folder / "study"]


def write_inputs(folder, posts, cases):
    (folder / "recipe.py").write_text(RECIPE)
    (folder / "cases.yaml").write_text(cases)
    rows = [row | {"split": "test" if at < 4 else "train"} for at, row in enumerate(posts[:12])]
    write_lines(folder / "data.jsonl", rows)
    return command_in(folder)


@pytest.fixture(scope="module")
def studied(posts, tmp_path_factory):
    """The folder of a study of two cases over two seeds, with its inputs."""
    folder = tmp_path_factory.mktemp("studied")
    main(list(map(str, [*write_inputs(folder, posts, "reward: {grid: {letter: [a, e]}}"), "--seeds", 1, 2])))
    return folder


def shared_sft(plan):
    lines = plan.splitlines()
    users = (lines[at + 1].split(maxsplit=1)[1] for at, line in enumerate(lines) if line.startswith("  sft"))
    return [names.removeprefix("by ").split("; ") for names in users]


@pytest.mark.slow
def test_a_dry_run_shares_sft_only_where_the_recipe_gives_it_the_same(visp, posts, tmp_path):
    cases = {"plain": {}, "reward": {"letter": "e", "ppo_k": 2}, "rate": {"rate": 2}, "rows": {"rows": 1}}
    cases |= {"half": {"scale": 0.5}, "third": {"scale": 0.3}, "half too": {"scale": 0.5, "letter": "e"}}
    cases |= {"patient": {"patience": 1}, "more so": {"patience": 2}}
    plan = visp(*write_inputs(tmp_path, posts, json.dumps({"p": cases})), "--dry_run", "--seeds", 1, 2).out
    groups = [["plain", "reward"], ["rate"], ["rows"], ["half", "half too"], ["third"], ["patient"], ["more so"]]
    assert shared_sft(plan) == [[f"p:{name}" for name in group] for group in groups]
    assert "32 of 32 runs" in plan and not (tmp_path / "study").exists()


@pytest.mark.slow
def test_every_case_is_scored_by_every_cases_reward(studied):
    assert sorted(run.name for run in (studied / "study/seed-1").iterdir()) == ["ppo", "ppo,letter-e", "sft"]
    assert not same_weights(*(studied / f"study/seed-{seed}/sft/sft/model.safetensors" for seed in (1, 2)))
    with (studied / "study/ablations.csv").open(encoding="utf-8-sig") as file:
        table = {row["case"]: row for row in csv.DictReader(file)}
    for case, run in {"letter=a": "ppo", "letter=e": "ppo,letter-e"}.items():
        files = [studied / f"study/seed-{seed}/{run}/predictions-test-k3.jsonl" for seed in (1, 2)]
        texts = [line["prediction"] for file in files for line in read_lines(file)]
        for letter, column in {"a": "reward/letters", "e": "reward/letters (letter=e)"}.items():
            assert float(table[case][column]) == pytest.approx(sum(text.count(letter) for text in texts) / 8)
    assert (studied / "study/ablations.html").read_text().count("<img") >= 4


@pytest.mark.slow
def test_a_study_grows_by_a_case_and_notices_edited_code(visp, refused, studied, tmp_path):
    backup = shutil.copytree(studied, tmp_path / "backup")
    try:
        (studied / "cases.yaml").write_text("reward: {half: {scale: 0.5}, o: {letter: o}}")
        log = visp(*command_in(studied), "--seeds", 1).err
        assert [log.count(line) for line in ("Supervised fine-tuning", "PPO against")] == [1, 2]
        cases = json.loads((studied / "study/ablations.json").read_text())["parts"]["reward"]
        assert {name: len(case["seeds"]) for name, case in cases.items()} == {
            "letter=a": 2,
            "letter=e": 2,
            "half": 1,
            "o": 1,
        }
        (studied / "recipe.py").write_text(RECIPE.replace("scale * super", "scale**2 * super"))
        assert "2 of 4 runs are still to train" in visp(*command_in(studied), "--seeds", 1, "--dry_run").out
        (studied / "recipe.py").write_text(RECIPE.replace("text.count", "-text.count"))
        assert "the code of the reward letters" in refused(*command_in(studied), "--seeds", 1)
    finally:
        shutil.copytree(backup, studied, dirs_exist_ok=True)
        for run in studied.glob("study/seed-1/*"):
            if not (backup / run.relative_to(studied)).exists():
                shutil.rmtree(run)


@pytest.mark.slow
def test_a_studys_runs_give_evaluate_the_same_figures(visp, refused, studied, tmp_path):
    command = ["evaluate", *FAST_METRICS, "--output_dir", tmp_path, "--runs"]
    runs = [studied / f"study/seed-{seed}/{run}" for run in ("ppo", "ppo,letter-e") for seed in (1, 2)]
    assert "not scored by letters" in visp(*command, *runs).err
    ours, theirs = (json.loads((folder / "ablations.json").read_text()) for folder in (tmp_path, studied / "study"))
    found, expected = ours["parts"]["runs"]["ppo,letter-e"], theirs["parts"]["reward"]["letter=e"]
    for metric in ("words", "reward/variety", "distinct_1"):
        assert found["intervals"][metric] == pytest.approx(expected["intervals"][metric])
        assert found["differences"][metric] == expected["differences"][metric]
    assert "is a whole study" in refused(*command, studied / "study")
    assert "no case ends with it" in refused(*command, studied / "study/seed-1/sft")
    assert "Did you mean bleu1" in refused(*command_in(studied), "--metrics", "blue1", "--dry_run")


@pytest.mark.slow
def test_a_kept_case_keeps_the_reward_that_it_gave_its_stage(visp, posts, tmp_path):
    command = write_inputs(tmp_path, posts, "reward: {a: {}, e: {letter: e}}")
    recipe = RECIPE.replace(", extra_rewards=[letters]", "").replace("train_ppo(run)", "train_ppo(run, [letters])")
    (tmp_path / "recipe.py").write_text(recipe)
    visp(*command, "--sft_max_steps", 0, "--cases", "reward:a")
    log = visp(*command, "--sft_max_steps", 0, "--cases", "reward:e", "--overwrite_output_dir").err
    assert log.count("PPO against") == 1
    titles = json.loads((tmp_path / "study/ablations.json").read_text())["titles"]
    assert {"reward/letters", "reward/letters (e)"} <= titles.keys()


@pytest.mark.slow
def test_a_case_is_exported_and_pushed_with_its_row_and_its_recipe(visp, refused, studied, hub):
    assert "Did you mean" in refused(*command_in(studied), "--export", "reward:letter=i")
    assert "no model of seed 3" in refused(*command_in(studied), "--export", "reward:letter=e", "--seeds", 3)
    printed = visp(*command_in(studied), "--export", "reward:letter=e", "--seeds", 2)
    model, run = studied / "study/models" / printed.out.split()[1], studied / "study/seed-2/ppo,letter-e"
    assert "PPO against" not in printed.err and same_weights(model / "model.safetensors", run / "ppo/model.safetensors")
    rows = [row for row in read_lines(studied / "study/split.jsonl") if row["split"] == "test"]
    written = [found[0].text for found in SarcasmGenerator.from_pretrained(model).batch(rows, seed=2)]
    assert written == [line["prediction"] for line in read_lines(run / "predictions-test-k3.jsonl")]
    visp("push", model, "lab/winner")
    card = ModelCard(hub.repos["lab/winner"].files["README.md"].decode()).text
    row = next(line for line in (studied / "study/ablations.md").read_text().splitlines() if "| letter=e" in line)
    assert " ".join(row.split()) in " ".join(card.split())
    assert RECIPE.strip() in card and "letter: e" in card and str(studied) not in card


@pytest.mark.parametrize(
    ("edit", "cases", "message"),
    [
        (("run_recipe(job, options=Options)", "pass"), "a: {x: }", "never calls `run_recipe`"),
        (("", ""), "a: {x: {leter: e}}", "Did you mean"),
        (("", ""), "a: {grid: {rate: [1, fast]}}", "--rate is 'fast'"),
        (("settings.sft.learning_rate *= options.rate", "settings.seed = 0"), "a: {x: }", "sets `seed`"),
        (("train_sft(run,", "dict("), "a: {x: }", "does not call `train_sft`"),
    ],
)
def test_a_recipe_that_cannot_be_compared_is_refused_before_training(refused, posts, tmp_path, edit, cases, message):
    command = write_inputs(tmp_path, posts, cases)
    (tmp_path / "recipe.py").write_text(RECIPE.replace(*edit))
    assert message in refused(*command)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_a_task_of_ones_own_goes_without_the_ranker_of_the_preset(visp, tmp_path):
    rows = [{"prompt": f"Say {at}.", "split": "test" if at < 2 else "train"} for at in range(8)]
    (tmp_path / "cases.yaml").write_text("p: {grid: {ppo_k: [2, 3]}}")
    command = ["ablations", "--config", "vlm", "--policy_model", "tiny:llama", "--reward", "variety", "--use_cpu"]
    command += ["--data", write_lines(tmp_path / "data.jsonl", rows), "--cases_file", tmp_path / "cases.yaml"]
    assert "2 of 2 runs" in visp(*command, "--output_dir", tmp_path / "study", "--dry_run").out
