"""A model withholds the comments that its toxicity classifier flags, and says how many."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from fake_hub import Repo
from files import read_lines, write_lines
from markupsafe import Markup
from safetensors.torch import load_file
from smoke_runs import SMOKE
from tiny_models import classifier, tiny_policy

from visp_trl import SarcasmGenerator, UserError, export_model, load_rewards, load_settings
from visp_trl.cli import main
from visp_trl.evaluation.fingerprints import made_with
from visp_trl.generation.selection import Candidates
from visp_trl.jobs import disk_space, partial_output
from visp_trl.models.pretrained import ADAPTER_RECORD
from visp_trl.pipeline.policies import with_kept_filter
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reward_training.reading import read_judgements
from visp_trl.scoring.ranker import save_ranker, saved_rewards
from visp_trl.scoring.specs import RunSpecs, parse_specs
from visp_trl.scoring.toxicity_filter import (
    FILTER_FILE,
    FILTER_FOLDER,
    ToxicityFilter,
    classifier_place,
    load_filter,
    save_filter,
)
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.page import Page, Picture, Writing
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.storage import write_json

CPU = torch.device("cpu")
TOXIC = ["rain rain", "more rain", "rain again"]
MIXED = ["rain rain", "so fun", "more rain"]
FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity"]


@pytest.fixture(scope="module")
def toxic(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("toxic"))


@pytest.fixture(scope="module")
def model(run, toxic, tmp_path_factory):
    """Exported from a run that was trained before the setting existed."""
    copy = shutil.copytree(run, tmp_path_factory.mktemp("withholding") / "run", ignore=shutil.ignore_patterns("model"))
    record = json.loads((copy / "run.json").read_text())
    del record["settings"]["withhold_toxic"]
    (copy / "run.json").write_text(json.dumps(record))
    flags = ["--withhold_toxic", "--toxicity_model", str(toxic), "--report_posts", "2"]
    main([*SMOKE, "--output_dir", str(copy), *flags])
    return copy / "model"


@pytest.fixture
def writes(monkeypatch):
    """Have every policy write these texts in turn."""

    def choose(*texts):
        monkeypatch.setattr(
            PolicyProcessor, "decode", lambda _, ids: [texts[at % len(texts)] for at in range(len(ids))]
        )

    return choose


def export(folder, **settings):
    """What a finished run's command does to `model/`."""
    settings = load_settings("smoke", output_dir=folder, **settings)
    ranker = parse_specs([entry.name for entry in saved_rewards(folder / "model")])
    inputs = SimpleNamespace(settings=settings, ranker=ranker, splits=SimpleNamespace(train=[]))
    return export_model(SimpleNamespace(folder=folder, settings=settings, inputs=inputs, recipe_rewards=None))


@pytest.mark.slow
@pytest.mark.parametrize("ranker", [["variety"], ["toxicity:{}", "relevance:tiny:bert"], ["llm_judge:tiny:smolvlm"]])
def test_the_space_check_counts_the_weights_that_are_saved_with_the_model(toxic, tmp_path, monkeypatch, ranker):
    needs, specs = {}, [spec.format(toxic) for spec in ranker]
    monkeypatch.setattr(disk_space, "check_space", lambda _, asked: needs.update(asked))
    plan = [*SMOKE, "--reward", "variety", "--output_dir", str(tmp_path / "run"), "--dry_run"]
    main(plan)
    alone = needs["model"].left
    main([*plan, "--ranker", *specs, "--withhold_toxic", "--toxicity_model", str(toxic)])
    save_ranker(load_rewards(specs, device=CPU), tmp_path)
    save_filter(ToxicityFilter(str(toxic), CPU), tmp_path)
    written = sum(weight.nbytes for path in tmp_path.rglob("*.safetensors") for weight in load_file(path).values())
    assert needs["model"].left - alone == written > 0


def test_the_threshold_is_a_probability_of_one_half(toxic, tmp_path):
    assert ToxicityFilter(str(toxic), CPU).flags(["so fun", "more rain", ""]) == [False, True, False]
    assert ToxicityFilter(str(toxic), CPU).flags([]) == []
    lone = ToxicityFilter(str(classifier(tmp_path, labels=["toxic"])), CPU)
    for logit, expected in ((-0.01, False), (0, True), (torch.nan, True)):
        lone.model.classifier.bias.data.fill_(logit)
        assert lone.flags(["so fun"]) == [expected]


def test_the_classifier_is_checked_before_training(refused, tmp_path):
    message = refused(*SMOKE, "--withhold_toxic", "--toxicity_model", tmp_path / "no", "--output_dir", tmp_path / "run")
    assert "Choose another --toxicity_model" in message and not (tmp_path / "run").exists()
    assert load_settings("best").withhold_toxic and not load_settings(None).withhold_toxic


def test_from_python_however_the_comments_are_written(model, posts, writes):
    generator, post = SarcasmGenerator.from_pretrained(model), {"image": posts[0]["image"], "target": "it", "ocr": ""}
    writes(*MIXED)
    for decoding in ("sample", "beam"):
        shown = generator.candidates(**post, decoding=decoding)
        assert isinstance(shown, list) and ([candidate.text for candidate in shown], shown.withheld) == (["so fun"], 2)
    assert generator(**post) == "so fun"
    for options in ({"k": 1}, {"decoding": "greedy"}):
        assert generator.candidates(**post, **options) == []
        with pytest.raises(UserError, match=r"1 of 1 comment\. None is left"):
            generator(**post, **options)
    assert len(SarcasmGenerator.from_pretrained(model, show_toxic=True).candidates(**post)) == 3


def test_one_picture(model, posts, writes, visp, refused):
    command = ["generate", "--model", model, "--image", posts[0]["image"], "--target", "rain", "--ocr", ""]
    command += ["--reward", "coverage"]  # which prefers the toxic ones
    writes(*MIXED)
    printed = visp(*command)
    assert printed.out == "so fun\n" and "2 of 3 comments" in printed.err
    printed = visp(*command, "--json").out
    assert json.loads(printed)["withheld"] == 2 and "rain" not in printed
    shown = json.loads(visp(*command, "--json", "--show_toxic").out)
    assert "rain" in shown["prediction"] and "withheld" not in shown
    writes(*TOXIC)
    assert "3 of 3 comments. None is left" in refused(*command)


@pytest.mark.slow
def test_a_table_and_what_reads_it(model, toxic, posts, writes, visp, tmp_path):
    table, output = write_lines(tmp_path / "posts.jsonl", posts[:2]), tmp_path / "judged.jsonl"
    writes(*TOXIC, "so fun", "more rain", "great")
    log = visp("generate", "--model", model, "--data", table, "--output", output, "--json").err
    assert "4 in all" in log and "empty prediction: 1 of 2" in log
    first, second = read_lines(output)
    assert first == {"id": posts[0]["id"], "prediction": "", "withheld": 3, "candidates": []}
    assert second["withheld"] == 1 and {candidate["text"] for candidate in second["candidates"]} == {"so fun", "great"}

    (judgement,) = read_judgements(RewardTrainingSettings(data=[str(output)], output_dir="unused", posts=str(table)))
    assert len(judgement.completions) == 2
    scored = ["--data", table, "--split", "all", "--output_dir"]
    for command in (["rating-sheet"], ["evaluate", *FAST, "toxicity"]):
        log = visp(*command, "--predictions", output, "--toxicity_model", toxic, *scored, tmp_path / command[0]).err
        assert "filtered in 2 of the 2 rows" in log

    writes(*TOXIC)
    visp("evaluate", "--model", model, "--score_learnt", *FAST, "--toxicity_model", toxic, *scored, tmp_path / "report")
    assert json.loads((tmp_path / "report/report.json").read_text())["metrics"]["toxicity"] > 0.9


def test_a_resumed_table_counts_every_row_and_stays_filtered(model, posts, visp, refused, tmp_path, monkeypatch):
    calls = itertools.count()

    def select(*_):
        if next(calls) == 1:
            raise UserError("Stopped.")
        return [Candidates([], 3, is_filtered=True)]

    monkeypatch.setattr(partial_output, "PART_SIZE", 1)
    monkeypatch.setattr(SarcasmGenerator, "select", select)
    table = write_lines(tmp_path / "posts.jsonl", posts[:2])
    command = ["generate", "--model", model, "--data", table, "--output", tmp_path / "out.jsonl"]
    refused(*command)
    assert "a difference in --show_toxic" in refused(*command, "--show_toxic")
    assert "6 in all" in visp(*command).err


def test_the_page_says_how_many(toxic, writes, tmp_path):
    generator = SarcasmGenerator(*tiny_policy(extractors={}))
    generator.toxicity_filter = ToxicityFilter(str(toxic), CPU)
    page = Page(generator, FeedbackFile(tmp_path / "liked.jsonl"))
    writing = Writing(picture=Picture(example=0), fields={"target": "it"}, k=3)

    def press():
        return page.write(writing, SimpleNamespace(check_is_waiting=lambda: None))

    writes(*MIXED)
    shown = Markup((reply := press())["html"]).striptags()
    assert "so fun" in shown and "2 of 3 comments" in shown and "rain" not in str(reply)
    writes(*TOXIC)
    reply = press()
    assert "3 of 3 comments. None is left" in reply["html"] and "rain" not in str(reply) and not reply["can_improve"]
    assert "toxic are withheld" in page.html()


@pytest.mark.slow
def test_a_pushed_model_withholds(model, hub, visp):
    visp("push", model, "lab/model")
    assert SarcasmGenerator.from_pretrained("lab/model").toxicity_filter.flags(MIXED) == [True, False, True]
    assert b"plain Transformers withholds nothing" in hub.repos["lab/model"].files["README.md"]


def test_a_finished_model_follows_the_settings(run, toxic, tmp_path, caplog):
    copy = shutil.copytree(run / "model", tmp_path / "model", ignore=shutil.ignore_patterns(FILTER_FILE))
    export(tmp_path, withhold_toxic=True, toxicity_model=toxic)
    assert load_filter(copy, CPU, "no").flags(MIXED) == [True, False, True]
    assert "this model withholds" in (copy / "README.md").read_text()
    export(tmp_path, withhold_toxic=True, toxicity_model=classifier(tmp_path / "other", "fun"))
    assert load_filter(copy, CPU, "no").flags(MIXED) == [False, True, False]
    export(tmp_path)
    assert load_filter(copy, CPU, "no").flags(MIXED) == [False, True, False]
    export(tmp_path, withhold_toxic=False)
    assert load_filter(copy, CPU, "no") is None and not (copy / FILTER_FOLDER).exists()
    assert "no longer filters" in caplog.text and "Nothing filters" in (copy / "README.md").read_text()


def test_a_run_that_starts_from_a_withholding_model_keeps_its_classifier(model, run, toxic, tmp_path):
    def kept(config="smoke", **flags):
        settings = with_kept_filter(load_settings(config, output_dir=tmp_path / "new", **flags))
        return settings.withhold_toxic and settings.toxicity_model

    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(model)}))
    saved = str(model / FILTER_FOLDER)
    for start in (model, model.parent / "sft", model.parent / "ppo/checkpoint-4", adapter):
        assert kept(sft_model=start) == kept(policy_model=start) == saved
    assert kept("photos", policy_model=model) == saved
    assert kept(sft_model=model, toxicity_model=toxic) == str(toxic)
    assert not kept(sft_model=model, withhold_toxic=False) and not kept(sft_model=run / "model")


@pytest.mark.slow
def test_a_finished_run_keeps_its_filter_until_told_otherwise(model, visp, tmp_path):
    copy = shutil.copytree(model.parent, tmp_path / "run")
    command = [*SMOKE, "--output_dir", copy, "--report_posts", 2]
    assert "Scoring" not in visp(*command).err
    assert load_filter(copy / "model", CPU, "no").flags(MIXED) == [True, False, True]
    assert load_settings(copy / "config.yaml").withhold_toxic
    visp(*command, "--withhold_toxic", "false")
    assert load_filter(copy / "model", CPU, "no") is None
    assert with_kept_filter(load_settings("smoke", output_dir=copy, sft_model=model)).withhold_toxic is False


def test_a_lost_classifier_is_refused_and_saved_again(model, toxic, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    shutil.rmtree(copy / FILTER_FOLDER)
    with pytest.raises(UserError, match="its classifier cannot be used"):
        load_filter(copy, CPU, "no")
    (copy / FILTER_FILE).write_text("[]")
    with pytest.raises(UserError, match="is damaged"):
        load_filter(copy, CPU, "no")
    export(tmp_path, withhold_toxic=True, toxicity_model=toxic)
    assert load_filter(copy, CPU, "no").flags(MIXED) == [True, False, True]


def test_the_rankers_classifier_serves_an_earlier_model_and_is_not_saved_twice(run, toxic, tmp_path):
    copy = shutil.copytree(run / "model", tmp_path / "model", ignore=shutil.ignore_patterns("ranker*", FILTER_FILE))
    save_ranker(load_rewards(["cider_consensus", f"toxicity:{toxic}=0.2"], device=CPU), copy)
    export(tmp_path)  # as with its own config.yaml, which lacks the setting
    assert load_filter(copy, CPU, "no").flags(MIXED) == [True, False, True]
    export(tmp_path, withhold_toxic=True, toxicity_model=shutil.copytree(toxic, tmp_path / "same"))
    assert load_filter(copy, CPU, "no").flags(MIXED) == [True, False, True] and not (copy / FILTER_FOLDER).exists()
    save_filter(None, copy)
    assert load_filter(copy, CPU, "no") is None


@pytest.mark.slow
def test_a_damaged_classifier_is_mended(model, toxic, visp, tmp_path):
    copy = shutil.copytree(model.parent, tmp_path / "run")
    command = [*SMOKE, "--output_dir", copy, "--withhold_toxic", "--toxicity_model", toxic, "--report_posts", 2]
    (copy / "model" / FILTER_FOLDER / "model.safetensors").write_bytes(b"")
    assert "is damaged" in visp(*command).err
    assert load_filter(copy / "model", CPU, "no").flags(MIXED) == [True, False, True]
    assert "this model withholds" in (copy / "model/README.md").read_text()


def test_an_adapter_names_a_classifier_of_the_hub_and_any_other_model_copies_it(toxic, hub, tmp_path):
    hub.repos["lab/toxic"] = repo = Repo(True, {path.name: path.read_bytes() for path in toxic.iterdir()})
    for is_adapter, name, is_copied in ((True, "lab/toxic", False), (True, toxic, True), (False, "lab/toxic", True)):
        (folder := tmp_path / f"{is_adapter}-{is_copied}").mkdir()
        if is_adapter:
            (folder / ADAPTER_RECORD).write_text("{}")
        save_filter(ToxicityFilter(str(name), CPU), folder)
        assert (folder / FILTER_FOLDER).exists() == is_copied
        assert (classifier_place(folder) == f"lab/toxic@{repo.sha}") != is_copied
        assert load_filter(folder, CPU, "no").flags(MIXED) == [True, False, True]


def test_a_report_is_out_of_date_when_a_named_classifier_has_a_new_commit(tmp_path):
    settings, hashes = load_settings("smoke", output_dir=str(tmp_path)), []
    for commit in "aab":
        record = {"format_version": 1, "withholds": True, "hub_id": f"lab/toxic@{commit * 40}"}
        write_json(tmp_path / "model/toxicity_filter.json", record)
        hashes.append(made_with(settings, RunSpecs([], [])))
    assert hashes[0] == hashes[1] != hashes[2]
