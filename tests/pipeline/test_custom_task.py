"""Tasks other than the paper's: no target, no comments, a prompt of the user's own."""

import json
import runpy
import shlex
import shutil

import pytest
from files import ROOT, read_lines, write_lines
from smoke_runs import SMOKE

from visp_trl import SarcasmGenerator, UserError, load_posts, load_settings
from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.prompt_templates import checked_template
from visp_trl.data.task import choose_task, reported_task
from visp_trl.pipeline import task
from visp_trl.policies.loading import load_processor
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.trainers.aux_losses import load_losses

LENGTH = str(ROOT / "rewards/length.py")
EXAMPLE = "examples/alt_text/alt_text.yaml"
BRIEF = ["--ppo_max_steps", 1, "--ppo_k", 2, "--ppo_per_device_train_batch_size", 2, "--max_new_tokens", 4]


def next_command(shown):
    words = shlex.split(shown.out.splitlines()[-1])
    assert words[:2] == ["Next:", "visp"]
    return words[2:]


@pytest.fixture(scope="module")
def pictures(posts):
    return list(dict.fromkeys(row["image"] for row in posts))[:10]


@pytest.fixture(scope="module")
def photos(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("photos")
    for number, picture in enumerate(pictures):
        split = folder / ("test" if number < 3 else "train")
        split.mkdir(exist_ok=True)
        shutil.copy(picture, split / f"{number}.PNG")
    return folder


@pytest.fixture
def table(tmp_path, pictures):
    def write(*rows):
        return write_lines(
            tmp_path / "posts.jsonl", [{"image": image} | row for image, row in zip(pictures, rows, strict=False)]
        )

    return write


def test_a_folder_of_photos_is_a_table(photos, tmp_path, pictures, caplog):
    splits = load_posts(photos)
    assert list(splits["test"]["id"]) == ["0.PNG", "1.PNG", "2.PNG"] and len(splits["train"]) == 7
    for name in ("a/1.png", "b/1.png", "2.png", ".thumbnails/3.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(pictures[0], tmp_path / name)
    assert [row["id"] for row in read_examples(tmp_path)] == ["2.png", "a/1.png", "b/1.png"]
    assert "notes.txt" in caplog.text
    with pytest.raises(UserError, match="no `product`, which the prompt template names"):
        read_examples(tmp_path, fields=["product"])
    (tmp_path / "a").rename(tmp_path / "train")
    with pytest.raises(UserError, match=r"2 photos in none: 2\.png, b/1\.png"):
        read_examples(tmp_path)


def test_posts_with_no_text_are_told_apart_by_their_pictures(table, pictures, tmp_path):
    assert [len(split) for split in load_posts(table(*[{}] * 10)).values()] == [8, 1, 1]
    rows = [{"image": image} for image in pictures]
    Provenance(ExampleHashes.of(rows[:2])).save(tmp_path)
    assert Provenance.read(tmp_path).trained.match(rows[1:3]) == [True, False]


def test_a_blank_among_targets_or_comments_is_a_mistake(table):
    mixed = table({"target": "rain", "text": "a"}, {"target": None, "text": "b"})
    with pytest.raises(UserError, match=r"(?s)line 2: `target` is empty.*--optional_target"):
        read_examples(mixed)
    assert [row["target"] for row in read_examples(mixed, optional_target=True)] == ["rain", None]
    with pytest.raises(UserError, match="line 2: `text` is empty"):
        read_examples(table({"text": "a"}, {"text": " "}), optional_target=True)
    assert read_examples(table({"text": "", "target": None}))[0].keys() == {"id", "image"}


@pytest.mark.parametrize(("title", "name"), [("Comments", "text"), ("txt", "text"), ("taget", "target")])
def test_a_slip_in_a_title_does_not_change_the_task(table, title, name):
    with pytest.raises(UserError, match=f"Did you mean {title}.*--columns {name}="):
        read_examples(table({title: "a"}))
    assert read_examples(table({title: "a"}), fields=[title])[0][title] == "a"


def test_a_field_finds_its_column_in_any_case(table):
    assert read_examples(table({"PRODUCT name": "mug"}), fields=["Product_Name"])[0]["Product_Name"] == "mug"
    assert read_examples(table({"item": "mug"}), fields=["Product"], columns={"product": "item"})[0]["Product"] == "mug"
    with pytest.raises(UserError, match="line 2: `product` is empty"):
        read_examples(table({"product": "mug"}, {"product": ""}), fields=["product"])
    assert checked_template("{{a}} {Target} {OCR} {Size} {size}") == "{{a}} {target} {ocr} {Size} {Size}"


def test_the_header_of_a_sheet_with_no_comments_is_found_under_its_title(tmp_path, pictures):
    (tmp_path / "t.csv").write_text(f"Image\n\nImage;Target\n{pictures[0]};rain\n")
    assert read_examples(tmp_path / "t.csv") == [{"id": "row-1", "image": pictures[0], "target": "rain"}]


@pytest.mark.parametrize(
    ("config", "changes", "reward"),
    [
        ("smoke", {}, ["dip"]),
        ("smoke", {"prompt_template": "Be sarcastic about {target}."}, ["dip"]),
        ("smoke", {"prompt_template": "Describe it.", "reward": "dip"}, ["dip"]),
        ("smoke", {"prompt_template": "Describe it.", "ppo_max_steps": 0}, []),
        ("best", {"algorithm": "dpo"}, []),
        ("best", {"algorithm": "dpo", "reward": "dip"}, ["dip"]),
    ],
)
def test_dip_stays_only_if_the_task_asks_for_it(config, changes, reward):
    rows = [{"id": "1", "target": "a", "text": "b", "chosen": "c", "rejected": "d"}]
    assert task.fitted_to(rows, *task.with_task(load_settings(config, controls=[], **changes))).reward == reward


def test_a_fields_name_does_not_make_a_task_sarcastic():
    assert choose_task(None, "Describe the iron {sarcasm_level}.").name == "custom"


def test_a_detector_words_the_report_unless_the_task_is_named():
    described = choose_task(None, "Describe it.")
    assert reported_task(described, ["dip"], is_named=False).name == "sarcasm"
    assert reported_task(described, ["dip"], is_named=True).name == "custom"
    assert reported_task(described, ["variety"], is_named=False).name == "custom"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt_template", "Describe it."], "no reward is named"),
        (["--prompt_template", "Sell {prodcut}.", "--reward", LENGTH], "template names; it has 'image', 'product'"),
        (["--prompt_template", "Mock {target}.", "--reward", LENGTH], "no `target` column"),
        (["--prompt_template", "Say {Text}.", "--reward", LENGTH], "That is the answer"),
        (["--controls", "length"], "--controls needs reference completions"),
        (["--ppo_max_steps", 0], "no PPO step needs reference completions"),
        (["--reward"], "PPO needs a reward"),
        (["--algorithm", "dpo", "--reward"], "`chosen` and `rejected`, or a reward"),
    ],
)
def test_a_task_that_cannot_train_is_refused(refused, table, tmp_path, flags, message):
    assert message in refused(*SMOKE, "--data", table({"product": "mug"}), *flags, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_prepare_keeps_every_row_that_has_no_comment(visp, pictures, tmp_path):
    rows = [{"image": image, "question": question} for image in pictures for question in ("who", "where")]
    visp(
        "prepare",
        "--data",
        write_lines(tmp_path / "t.csv.jsonl", rows),
        "--prompt_parts",
        "--output_dir",
        tmp_path / "out",
    )
    assert [len(split) for split in load_posts(tmp_path / "out").values()] == [16, 2, 2]


@pytest.mark.slow
def test_the_alt_text_example_runs_on_photos_alone(visp, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    rewards = [spec.replace("image_relevance", "image_relevance:tiny:siglip") for spec in load_settings(EXAMPLE).reward]
    flags = ["--policy_model", "tiny:smolvlm", "--reward", *rewards, "--threads", 1, "--mixed_precision", "no", *BRIEF]
    shown = visp("train", "--config", EXAMPLE, "--data", photos, *flags, "--output_dir", tmp_path)
    assert "SFT, the CE term and reference metrics are left out" in shown.err
    assert not (tmp_path / "reward").exists() and not (tmp_path / "sft").exists()
    assert load_processor(tmp_path / "model").extractors == {}
    logged = read_lines(tmp_path / "metrics.jsonl")[0]
    assert {"loss/grpo", "reward/style", "reward/image_relevance"} <= logged.keys() and "loss/ce" not in logged
    assert json.loads((tmp_path / "report.json").read_text())["posts"] == 3
    card = (tmp_path / "model/README.md").read_text()
    assert (
        "sarcas" not in card.replace("SarcasmGenerator", "").lower()
        and "generator('photo.jpg')" in card
        and "On 3 test examples" in card
    )
    visp("generate", "--model", tmp_path / "model", "--data", photos / "test", "--output", tmp_path / "alt.jsonl")
    written = read_lines(tmp_path / "alt.jsonl")
    assert [line["id"] for line in written] == ["0.PNG", "1.PNG", "2.PNG"]
    alone = visp(*next_command(shown))
    assert alone.out.strip() == written[0]["prediction"]


def test_the_example_is_short_and_its_style_pays_for_a_plain_sentence():
    files = [ROOT / EXAMPLE, ROOT / "examples/alt_text/style.py"]
    assert sum(len(file.read_text().splitlines()) for file in files) < 40
    style = runpy.run_path(str(files[1]))["style"]
    assert style("A brown dog catches a frisbee in a park.") == 1
    worse = ["", "Dog.", "Dog frisbee park grass brown summer.", "A dog and a dog and a dog and a dog."]
    worse += ["An ugly dog catches a frisbee in a park.", "In this image we can see a dog.", "A dog is in a park with"]
    assert max(map(style, worse)) <= 0.5


@pytest.mark.slow
def test_a_templates_fields_reach_every_command(visp, refused, table, pictures, tmp_path):
    data = table(*({"Product": f"mug {number}", "text": f"nice {number}"} for number in range(4)))
    flags = ["--prompt_template", "Sell this {product}.", "--ppo_max_steps", 0, "--sft_max_steps", 1]
    shown = visp(*SMOKE, "--data", data, *flags, "--output_dir", tmp_path / "run")
    assert "--field" in next_command(shown) and visp(*next_command(shown)).out.strip()
    assert not (tmp_path / "run/reward").exists()
    model = ["--model", tmp_path / "run/model"]
    assert "needs --field product=VALUE" in refused("generate", *model, "--image", pictures[0])
    assert "NAME=VALUE" in refused("generate", *model, "--image", pictures[0], "--field", "mug")
    (tmp_path / "echo.py").write_text("def reward(prompts, **_):\n    return [len(one) for one in prompts]\n")
    echo = ["--reward", tmp_path / "echo.py"]
    single = visp("generate", *model, "--image", pictures[0], "--field", "PRODUCT=a=b", "--json", *echo)
    assert json.loads(single.out)["candidates"][0]["score"] == len("Sell this a=b.")
    visp("generate", *model, "--data", data, "--output", tmp_path / "out.jsonl", "--json", *echo)
    assert read_lines(tmp_path / "out.jsonl")[0]["candidates"][0]["score"] == len("Sell this mug 0.")
    assert json.loads(visp("score", *model, "--data", data, *echo).out.split("\n")[0])["score"] == len(
        "Sell this mug 0."
    )
    again = [*SMOKE, "--sft_model", tmp_path / "run/model", "--data", data, "--output_dir", tmp_path / "again"]
    assert "keeps the prompt" in refused(*again, "--prompt_template", "Buy it.")


@pytest.mark.slow
def test_the_pages_feedback_trains_as_it_is(visp, run, pictures, tmp_path):
    feedback = FeedbackFile(tmp_path / "feedback.jsonl")
    for picture, target in zip(pictures, ("rain", "", "monday"), strict=False):
        feedback.add({"image": picture, "target": target, "ocr": ""}, "great rain", "lovely traffic")
    flags = ["--sft_model", run / "model", "--algorithm", "dpo", "--data", feedback.path, *BRIEF]
    assert visp(*next_command(visp(*SMOKE, *flags, "--output_dir", tmp_path / "run"))).out.strip()
    assert json.loads((tmp_path / "run/ppo/result.json").read_text())["training_posts"] == 3
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["loss/dpo"] == pytest.approx(0.6931, abs=1e-3)
    assert not (tmp_path / "run/reward").exists()
    assert load_processor(run / "model").needs_target and not load_processor(tmp_path / "run/model").needs_target
    assert len(SarcasmGenerator.from_pretrained(tmp_path / "run/model").candidates(pictures[0], ocr="")) == 1
    assert load_settings(tmp_path / "run/config.yaml").reward == []
    learning = ["--model", "tiny:smolvlm", "--num_train_epochs", 1, "--use_cpu", "--output_dir", tmp_path / "reward"]
    visp("train-reward", "--data", feedback.path, *learning)
    scored = write_lines(tmp_path / "scored.jsonl", [{"image": pictures[0], "text": "great rain", "ocr": ""}])
    assert json.loads(visp("score", "--reward", tmp_path / "reward", "--data", scored).out)["score"] is not None


def test_a_loss_file_imports_its_sibling(tmp_path):
    (tmp_path / "loss_constants.py").write_text("SIZE = 3")
    (tmp_path / "own.py").write_text("from loss_constants import SIZE\ndef loss(rollout, outputs):\n    return SIZE")
    (loss,) = load_losses([f"{tmp_path / 'own.py'}=0.5"], "grpo")
    assert (loss.name, loss.weight, loss.function(None, None)) == ("own", 0.5, 3)


@pytest.mark.parametrize(
    ("template", "asks"),
    [("Write alt text. No sarcasm.", False), ("Don't be sarcastic.", False), ("Not rude, but sarcastic.", True)],
)
def test_a_template_that_forbids_sarcasm_does_not_ask_for_it(template, asks):
    assert (choose_task(None, template).name == "sarcasm") == asks
