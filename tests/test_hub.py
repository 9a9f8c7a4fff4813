import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from fake_hub import READ_TOKEN, WRITE_TOKEN, FakeHub, Repo
from helpers import SMOKE, write_lines
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from visp_trl import SarcasmGenerator, UserError, VispConfig, VispModel, VispProcessor, load_settings
from visp_trl.hub.cards import policy_card
from visp_trl.models.pretrained import locate


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the last server
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server
        server.shutdown()


def test_a_run_pushes_as_it_goes_and_nothing_private(visp, hub, posts, tmp_path):
    flags = ["--text_model", locate("tiny:bart"), "--push_to_hub", "--hub_model_id", "lab/model", "--hub_private_repo"]
    visp(*SMOKE, *flags, "--use_peft", "--sft_save_steps", 2, "--output_dir", tmp_path / "run")
    repo = hub.repos["lab/model"]
    assert repo.private
    places = [commit[0].partition("/")[0] if "README.md" not in commit else "root" for commit in repo.history]
    assert places == ["reward", "sft", "sft", "sft", "ppo", "root"]
    assert {name.rpartition(".")[2] for name in repo.files} == {"json", "safetensors", "md"}
    secrets = [WRITE_TOKEN, str(tmp_path), os.environ["VISP_CACHE"], *(row["text"] for row in posts)]
    assert not [
        (name, secret) for name, content in repo.files.items() for secret in secrets if secret.encode() in content
    ]
    local, pushed = (SarcasmGenerator.from_pretrained(name) for name in (tmp_path / "run/model", "lab/model"))
    assert pushed.batch(posts[:2], seed=0) == local.batch(posts[:2], seed=0)


def test_push_afterwards_and_run_the_cards_example(visp, hub, run, posts, tmp_path):
    visp("push", run, "lab/model")
    files = hub.repos["lab/model"].files
    assert {"model.safetensors", "sft/model.safetensors", "ppo/model.safetensors", "reward/README.md"} <= files.keys()
    card = ModelCard(files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.library_name) == ("image-text-to-text", "visp-trl")
    bleu1 = json.loads((run / "report.json").read_text())["floors"]["template"]["bleu1"]
    assert f"| template | {bleu1:.2f} |" in card.text and "offensive" in card.text and "ppo_kl_coef: 0.05" in card.text
    shutil.copy(posts[0]["image"], tmp_path / "photo.jpg")
    example = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    online = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
    assert subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, env=online, text=True).strip()


def test_a_pushed_dip_is_a_reward_and_a_private_one_needs_the_token(
    visp, refused, hub, run, posts, tmp_path, monkeypatch
):
    visp("push", run / "reward", "lab/dip", "--private")
    table = write_lines(tmp_path / "posts.jsonl", posts[:2])
    with monkeypatch.context() as anonymous:
        anonymous.delenv("HF_TOKEN")
        assert "Cannot load the model `lab/dip`" in refused("score", "--reward", "lab/dip", "--data", table)
    assert (
        visp("score", "--reward", "lab/dip", "--data", table).out
        == visp("score", "--reward", run / "reward", "--data", table).out
    )


def test_the_models_own_push_to_hub(hub, run, posts):
    VispModel.from_pretrained(run / "sft").push_to_hub("lab/own")
    VispProcessor.from_pretrained(run / "sft").push_to_hub("lab/own")
    written = [
        SarcasmGenerator.from_pretrained(name).batch(posts[:1], k=1, seed=0) for name in ("lab/own", run / "sft")
    ]
    assert written[0] == written[1]


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        ("hf_revoked", ["lab/model"], "Invalid user token"),
        (READ_TOKEN, ["lab/public"], "403"),
        (WRITE_TOKEN, ["others/model"], "403"),
        (WRITE_TOKEN, ["not a name"], "Cannot write to not a name"),
        (WRITE_TOKEN, ["lab/public", "--hub_private_repo"], "exists and is public"),
    ],
)
def test_the_token_and_the_repo_are_checked_before_training(refused, hub, tmp_path, monkeypatch, token, flags, message):
    hub.repos["lab/public"] = Repo(private=False)
    monkeypatch.setenv("HF_TOKEN", token)
    assert message in refused(*SMOKE, "--output_dir", tmp_path / "run", "--push_to_hub", "--hub_model_id", *flags)
    assert not (tmp_path / "run").exists()


def test_failed_uploads_lose_nothing_and_do_not_end_the_run(visp, refused, hub, tmp_path):
    hub.commit_faults = ["drop", 500, 403, "drop", "drop"]
    log = visp(*SMOKE, "--output_dir", tmp_path / "run", "--push_to_hub", "--hub_model_id", "lab/model").err
    assert log.count("Nothing is lost") == 4
    assert "failed" in refused("push", tmp_path / "run", "lab/model")
    assert not hub.repos["lab/model"].files
    visp("push", tmp_path / "run", "lab/model")
    assert hub.repos["lab/model"].files["model.safetensors"] == (tmp_path / "run/model/model.safetensors").read_bytes()


def test_a_push_replaces_the_earlier_model_and_keeps_other_files(visp, hub, run):
    hub.repos["lab/model"] = Repo(False, {"adapter_config.json": b"{}", "LICENSE": b"mine", "sft/config.json": b"{}"})
    visp("push", run / "model", "lab/model")
    assert {"adapter_config.json", "LICENSE", "sft/config.json"} - hub.repos["lab/model"].files.keys() == {
        "adapter_config.json"
    }


def test_a_saved_model_cannot_make_its_reader_unpickle(run, posts, tmp_path):
    folder = shutil.copytree(run / "model", tmp_path / "model")
    saved = json.loads((folder / "visp_processor.json").read_text())
    (folder / "visp_processor.json").write_text(json.dumps(saved | {"extractors": {"objects": "yolo:weights.pt"}}))
    with pytest.raises(UserError, match="--objects_extractor yolo:WEIGHTS"):
        SarcasmGenerator.from_pretrained(folder)(posts[0]["image"], "it")


def test_users_text_stays_text_in_the_card(run):
    hostile = "x\n```\n# Heading <img src=a> ![a](b)\n"
    ranker = [{"name": hostile, "kind": "plugin", "weight": 1}]
    card = policy_card(VispConfig.from_pretrained(run / "model"), load_settings(columns=[hostile]), ranker, None)
    page = MarkdownIt().render(card)
    assert "&lt;img src=a&gt;" in page and "<img" not in page and "<h1>Heading" not in page
