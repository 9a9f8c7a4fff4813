"""Programs that follow the manual of 0.1.0 keep working, as do the commands of every release."""

import json
import runpy
import shlex
import shutil

import pytest
import torch
from files import ROOT, read_lines, same_weights
from tiny_trainers import logged

import visp_trl
from visp_trl import SarcasmGenerator, SarcasmMetrics, load_settings, train
from visp_trl.cli.options import run_settings
from visp_trl.cli.parser import parse

WORK = ROOT / "tests/fixtures/release_0_1/work"
MODEL = ROOT / "tests/fixtures/release_0_1/model"
COMMANDS = [line for line in (ROOT / "tests/fixtures/released_commands.txt").read_text().splitlines() if line[0] != "#"]


@pytest.mark.slow
def test_the_commands_take_their_flags():
    for command in COMMANDS:
        words = shlex.split(command)
        arguments = parse(words)
        assert arguments.command == words[0]
        if words[0] in ("train", "train-dip", "ablations"):
            assert run_settings(arguments).output_dir


@pytest.mark.parametrize(
    ("recipe", "command"),
    [
        ("sft_then_ppo", "train"),
        ("train_dip", "train-dip"),
        *((name, name) for name in ("ablations", "adversarial", "baselines")),
    ],
)
def test_a_recipe_is_its_command(recipe, command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [f"{recipe}.py", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / f"recipes/{recipe}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: visp {command} ")


def test_the_public_names_and_the_checkouts_files_are_there():
    names = """AuxLoss DIPConfig DIPModel DIPProcessor DIPTrainer DIPTrainingConfig PPOConfig PPOTrainer SFTConfig
        SFTTrainer SarcasmGenerator SarcasmMetrics UserError VispConfig VispModel VispProcessor load_posts load_rewards
        load_settings train"""
    assert [name for name in names.split() if name not in visp_trl.__all__ or not getattr(visp_trl, name)] == []
    files = [f"accelerate_configs/{name}.yaml" for name in ("cpu", "single_gpu", "multi_gpu", "multi_node")]
    files += [f"rewards/{name}.py" for name in ("mentions_target", "no_hashtags", "repetition", "length")]
    assert [name for name in [*files, "visp_trl/evaluation/metric.py"] if not (ROOT / name).is_file()] == []


def test_generating_from_python_and_from_the_command(visp, tmp_path):
    generator, picture = SarcasmGenerator.from_pretrained(MODEL), str(WORK / "images/rain.png")
    candidates = generator.candidates(picture, "the weather", k=10, seed=0, ocr="closed")
    scores = [candidate.score for candidate in candidates]
    assert len(scores) == 10 and scores == sorted(scores, reverse=True)
    assert generator(picture, target="the weather", k=10, seed=0, ocr="closed") == candidates[0].text

    command = ["generate", "--model", MODEL, "--k", 10, "--seed", 0]
    printed = json.loads(visp(*command, "--image", picture, "--target", "the weather", "--ocr", "closed", "--json").out)
    assert printed["prediction"] == candidates[0].text
    assert [candidate["score"] for candidate in printed["candidates"]] == pytest.approx(scores)

    shutil.copy(picture, tmp_path)
    (tmp_path / "posts.csv").write_text("image,target,ocr\nrain.png,the weather,closed\n")
    visp(*command, "--data", tmp_path / "posts.csv", "--output", tmp_path / "predictions.jsonl")
    assert read_lines(tmp_path / "predictions.jsonl") == [{"id": "row-1", "prediction": candidates[0].text}]


@pytest.mark.slow
def test_the_whole_job_from_python_with_a_reward_dropped_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/brief.py").write_text(
        "def reward(prompts, completions, **kwargs):\n"
        "    return [1.0 if len(text.split()) <= 12 else 0.0 for text in completions]\n"
    )
    reused = {"sft_model": str(WORK / "stopped/sft"), "reward": [str(WORK / "stopped/reward"), "brief=0.3"]}
    model = train(load_settings("smoke", data=str(WORK / "posts.jsonl"), output_dir="runs/brief", **reused))
    run = tmp_path / "runs/brief"
    assert model.resolve() == (run / "model").resolve()
    kept = {"config.yaml", "run.json", "samples.jsonl", "report.json", "report.html", "predictions.jsonl", "ppo"}
    assert kept <= {path.name for path in run.iterdir()}
    line = read_lines(run / "metrics.jsonl")[0]
    assert line["reward/brief"] == 1  # this model stops at 8 tokens
    keys = "stage step loss loss/ce ppo_weight reward kl entropy distinct_2 commonest_opening length ratio"
    assert {*keys.split(), "clip_fraction", "logprob_gap"} <= line.keys()
    keys = "metrics floors systems references intervals differences subsets warnings implementations missing stages"
    assert {*keys.split(), "single_samples"} <= json.loads((run / "report.json").read_text()).keys()


def test_a_further_loss(tmp_path):
    from visp_trl import AuxLoss, PPOConfig, PPOTrainer, VispModel, VispProcessor, load_posts, load_rewards

    def imitate_the_best(rollout, outputs):
        scores = outputs.logprobs.sum(-1) / rollout.candidates.mask.sum(-1)
        return -scores.gather(1, rollout.best[:, None]).mean()

    sft = str(WORK / "stopped/sft")
    trainer = PPOTrainer(
        VispModel.from_pretrained(sft),
        PPOConfig(str(tmp_path), max_steps=2, logging_steps=1),
        processing_class=VispProcessor.from_pretrained(sft),
        train_dataset=load_posts(WORK / "posts.jsonl")["train"],
        reward=load_rewards([str(WORK / "stopped/reward")]),
        aux_losses=[AuxLoss("imitation", imitate_the_best, weight=0.1)],
    )
    trainer.train()
    trainer.save_model()
    assert [loss > 0 for loss in logged(trainer, "loss/imitation")] == [True, True]
    assert not same_weights(tmp_path / "model.safetensors", f"{sft}/model.safetensors")
    saved = VispModel.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(weight.cpu(), saved[name]) for name, weight in trainer.model.state_dict().items())


def test_the_metrics_from_python():
    scores = SarcasmMetrics().compute(
        predictions=["great, more rain"],
        references=["oh great, rain"],
        targets=["the rain"],
        skip_metrics=["meteor", "sent_bert", "incongruity", "toxicity"],
    )
    assert [scores["bleu1"], scores["rouge1"]] == pytest.approx([200 / 3] * 2, abs=0.01)  # two of three words
