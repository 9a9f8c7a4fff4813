"""`reward_options`, from Python, YAML and flags."""

import json
import shutil

import pytest
import torch
import yaml
from fake_judge import comment, fake_judge, question
from files import read_lines, write_lines
from pytest import approx
from smoke_runs import SMOKE
from tiny_models import tiny_policy, tiny_vlm
from tiny_trainers import one_rollout, ppo_trainer
from transformers import AutoModelForSequenceClassification

from visp_trl import load_rewards
from visp_trl.errors import UserError
from visp_trl.hub.files import contents
from visp_trl.models.pretrained import load_tokenizer, locate
from visp_trl.scoring.ranker import IncompleteRanker, load_ranker, save_ranker
from visp_trl.settings.loading import load_settings
from visp_trl.storage import read_json

CPU = torch.device("cpu")
FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]
KEY = "sk-Zq81xVw7Kp03"


@pytest.fixture
def brief(tmp_path):
    path = tmp_path / "brief.py"
    path.write_text(
        "async def reward(completions, limit=1, api_key=None, words=None, **kwargs):\n"
        "    return [kwargs.get('prize', 1) * (len(text.split()) <= limit) for text in completions]\n"
    )
    return str(path)


@pytest.mark.parametrize(
    "options",
    [{"brief": {"limit": 2, "prize": 3}}, '{"brief":\t{"limit": 2, "prize": 3e0}}', "brief: {limit: 2, prize: 3}"],
)
def test_a_plugin_gets_its_options_at_each_call(brief, options):
    mix = load_rewards([brief], options=options)
    assert [mix(completions=["a b", "a b c"]), mix(completions=["a"])] == [[3, 0], [3]]


def test_rewards_of_one_name_have_options_of_their_own(brief):
    options = {"length_fit": {"max_words": 1}, "length_fit_2": {"min_words": 6}, brief: {"limit": 3}}
    options["coverage"] = {"column": "brand"}
    mix = load_rewards(["length_fit", "length_fit", f"{brief}=2", "coverage"], options=options)
    scores = [reward(completions=["nice Acme shoe"], brand=["Acme Inc"])[0] for reward in mix.rewards]
    assert scores == approx([-0.2, -0.3, 1, 0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("breif: {limit: 2}", "names `breif`.*Did you mean brief"),
        ("brief: {limt: 2}", "no option `limt`. Did you mean limit"),
        ("brief: {completions: []}", "no option `completions`"),
        ("brief: {chat: maybe}", "true or false"),
        ("variety: {n: 2}", "`variety` has no option `n`. It takes none"),
        ("length_fit: {max_words: few}", "`max_words` of `length_fit` is wrong"),
        ("length_fit: {min_words: 3, max_words: 2}", "above its `max_words`"),
        ("brief: 2", "must map each reward's name"),
        ("brief: {limit: .nan}", "finite numbers"),
        (f"{{brief: {KEY}", "neither JSON nor YAML"),
    ],
)
def test_a_wrong_option_is_named(brief, options, message):
    with pytest.raises(UserError, match=message) as failure:
        load_rewards([brief, "variety", "length_fit"], options=options)
    assert KEY not in str(failure.value)


@pytest.mark.parametrize("policy", [tiny_policy, tiny_vlm])
def test_texts_are_strings_for_every_family_unless_a_reward_asks_for_chat(tmp_path, posts, policy):
    for name in ("plain", "talk"):
        (tmp_path / f"{name}.py").write_text(
            "import json, pathlib\n"
            "def reward(prompts, completions, **kwargs):\n"
            "    assert 'chat' not in kwargs\n"
            "    pathlib.Path(__file__).with_suffix('.json').write_text(json.dumps([prompts[0], completions[0]]))\n"
            "    return [0] * len(completions)\n"
        )
    mix = load_rewards([str(tmp_path / "talk.py"), str(tmp_path / "plain.py")], options={"talk": {"chat": True}})
    model, processor = policy()
    one_rollout(ppo_trainer(tmp_path / "out", posts[:1], mix, (model, processor)), posts[:1])
    prompt, completion = read_json(tmp_path / "plain.json")
    assert (prompt, type(completion)) == (processor.prompt(posts[0]), str)
    assert read_json(tmp_path / "talk.json") == [
        [{"role": "user", "content": prompt}],
        [{"role": "assistant", "content": completion}],
    ]


def test_a_classifier_pays_for_the_class_that_is_named_also_as_a_saved_ranker(tmp_path):
    labels = {0: "rude", 1: "neutral", 2: "Polite"}
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label=labels)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.1, 0.3, 0.6]).log()
    for part in (model, load_tokenizer("tiny:bert")):
        part.save_pretrained(tone := tmp_path / "tone")
    for label, expected in (("rude", 0.1), (1, 0.3), ("polite", 0.6)):
        mix = load_rewards([str(tone)], options={"tone": {"label": label}})
        assert mix(completions=["hi"]) == approx([expected])
    save_ranker(mix, tmp_path / "model")
    assert load_ranker(tmp_path / "model", [], CPU, "no")(completions=["hi"]) == approx([0.6])
    assert load_ranker(tmp_path / "model", [], CPU, "no", "tone: {label: rude}")(completions=["hi"]) == approx([0.1])
    assert load_rewards([f"toxicity:{tone}"], options="toxicity: {label: rude}")(completions=["hi"]) == approx([-0.1])
    with pytest.raises(UserError, match="rude, neutral, Polite, and not exactly one is named kind"):
        load_rewards([str(tone)], options={"tone": {"label": "kind"}})


def test_a_plugins_secret_is_not_saved_and_its_path_is_not_uploaded(brief, tmp_path):
    options = {"brief": {"limit": 2, "api_key": KEY, "words": [brief]}}
    save_ranker(load_rewards([brief], options=options), model := tmp_path / "model")
    assert read_json(model / "ranker.json")["rewards"][0]["options"] == {"limit": 2, "words": [brief]}
    with pytest.raises(IncompleteRanker, match="`api_key` is not saved"):
        load_ranker(model, [brief], CPU, "no")
    assert load_ranker(model, [brief], CPU, "no", "brief: {api_key: mine}")(completions=["a b", "a b c"]) == [1, 0]
    (uploaded,) = json.loads(contents(model, "me/model")["ranker.json"])["rewards"]
    assert (uploaded["options"], uploaded["withheld"]) == ({"limit": 2}, ["api_key", "words"])


@pytest.mark.slow
def test_a_wrong_name_or_option_stops_a_run_before_it_trains(refused, tmp_path):
    command = [*SMOKE, "--output_dir", tmp_path / "run", "--reward_options"]
    assert "names `dipp`" in refused(*command, "dipp: {}")
    assert "`dip` has no option `label`" in refused(*command, "dip: {label: 1}")
    assert "no option `api_key`" in refused(*command, f"judge: {{api_key: {KEY}}}", "--judge", "llm_judge:any")
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".safetensors", ".yaml", ".json")]


@pytest.mark.slow
def test_a_run_with_judges_from_training_to_evaluation(visp, refused, posts, tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_JUDGE_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    splits = ["train"] * 4 + ["test"] * 2
    data = write_lines(tmp_path / "posts.jsonl", [row | {"split": to} for row, to in zip(posts, splits, strict=False)])

    def answer(body):
        if body["model"] == "teacher":
            return str(len(comment(body)) % 5 + 1)
        return "4" if posts[4]["target"] in question(body).split("Comment:")[0] else "I cannot say."

    with fake_judge(answer) as server:
        reach, run = {"url": server.url}, tmp_path / "run"
        options = {"llm_judge": reach | {"rubric": "Is it kind?", "scale": 5}, "judge": reach}
        config = load_settings("smoke").model_dump(include={"text_model", "image_encoder", "vilt_tokenizer", "k"})
        config |= {"reward": "llm_judge:teacher", "judge": "llm_judge:examiner", "reward_options": options}
        config |= {"sft_max_steps": 0, "ppo_max_steps": 1, "ppo_logging_steps": 1, "max_new_tokens": 8}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | {"mixed_precision": "no"}))
        train = ["train", "--config", tmp_path / "job.yaml", "--data", data, "--output_dir", run, "--use_cpu", *FAST]
        train += ["--threads", 1]
        assert "would not be independent" in refused(*train, "--judge", "llm_judge:other/Teacher")
        printed = visp(*train)

        assert any(line.get("llm_judge/unparsed") == 0 for line in read_lines(run / "metrics.jsonl"))
        metrics = read_json(run / "report.json")["metrics"]
        assert (metrics["judge"], metrics["judge_unparsed"]) == (0.75, 0.5)
        assert KEY not in printed.out + printed.err
        assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
        assert not [path for path in (run / "model").rglob("*.*") if b"127.0.0.1" in path.read_bytes()]
        assert "Is it kind?" not in (run / "model/README.md").read_text()

        def changed(**own):
            return ["--reward_options", json.dumps(options | {"llm_judge": options["llm_judge"] | own})]

        assert "Is it rude?" in refused(*train, *changed(rubric="Is it rude?"))
        visp(*train, *changed(concurrency=2))

        model, given = shutil.copytree(run / "model", tmp_path / "pushed"), json.dumps({"llm_judge": reach})
        generate = ["generate", "--model", model, "--image", posts[0]["image"], "--target", "it", "--ocr", "", "--json"]
        assert "whose `url` is not saved" in refused(*generate)
        assert len(json.loads(visp(*generate, "--k", 1).out)["candidates"]) == 1
        candidates = json.loads(visp(*generate, "--reward_options", given).out)["candidates"]
        assert [candidate["score"] for candidate in candidates] == [
            len(candidate["text"]) % 5 / 4 for candidate in candidates
        ]
        assert question(server.requests[-1]["body"]).startswith("Is it kind?")

        scored = visp("score", "--reward", "llm_judge:teacher", "--data", data, "--reward_options", given).out
        assert [json.loads(line)["score"] for line in scored.splitlines()] == [
            len(row["text"]) % 5 / 4 for row in posts[:6]
        ]

        evaluate = ["evaluate", "--model", model, "--data", data, "--output_dir", tmp_path / "out", *FAST, "--k", 1]
        evaluate += ["--reward_options", json.dumps({"judge": reach})]
        assert "trained against" in refused(*evaluate, "--judge", "llm_judge:teacher")
        assert "names `judge`" in refused(*evaluate)
        visp(*evaluate, "--judge", "llm_judge:examiner")
        assert read_json(tmp_path / "out/report.json")["metrics"]["judge"] == 0.75
