"""Models and checkpoints go to a fake Hub whole, with nothing private, and come back the same."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2
import pytest
import torch
from fake_hub import READ_TOKEN, WRITE_TOKEN, Repo
from files import write_lines
from huggingface_hub import ModelCard, constants
from peft import LoraConfig
from safetensors.torch import load, save
from smoke_runs import SMOKE
from tiny_models import tiny_vlm
from transformers import AutoModel

from visp_trl import SarcasmGenerator, UserError, VispModel, VispProcessor, load_rewards
from visp_trl.errors import Interrupted
from visp_trl.hub import retrying
from visp_trl.hub.files import contents
from visp_trl.hub.retrying import RETRY_SECONDS
from visp_trl.hub.upload import Uploader
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import load_config, load_tokenizer, load_weights, local_folder, locate, pinned
from visp_trl.policies.loading import export_policy
from visp_trl.policies.lora import add_lora, save_policy
from visp_trl.settings.schema import HubSettings

PUSH = ["--push_to_hub", "--hub_model_id"]


def small_model(folder, value, **files):
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(save({"value": torch.tensor(value)}))
    for name, content in {"config.json": {}, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def small_run(folder, value, run_id, stages=("sft", "model")):
    for stage in stages:
        small_model(folder / stage, value)
    (folder / "run.json").write_text(json.dumps({"id": run_id} if run_id else {}))
    return folder


def value_in(files, place=""):
    return load(files[f"{place}model.safetensors"])["value"].item()


def files_of(folder, prefix=""):
    return {f"{prefix}{path.name}": path.read_bytes() for path in Path(folder).iterdir()}


def uploader(run_id="one", folder=None, **settings):
    return Uploader(HubSettings(hub_model_id="lab/model", **settings), run_id, folder)


@pytest.mark.slow
def test_a_run_pushes_as_it_goes_and_nothing_private(visp, refused, hub, posts, tmp_path):
    flags = ["--text_model", locate("tiny:bart"), *PUSH, "lab/model"]
    visp(*SMOKE, *flags, "--use_peft", "--sft_save_steps", 2, "--output_dir", tmp_path / "run")
    repo = hub.repos["lab/model"]
    assert repo.private
    places = [commit[0].partition("/")[0] if "README.md" not in commit else "root" for commit in repo.history]
    assert places == ["reward", "sft", "sft", "sft", "ppo", "root"]
    assert {"learnt.json", "reward/learnt.json"} <= repo.files.keys()
    assert repo.files["ranker/0/learnt.json"] == (tmp_path / "run/reward/learnt.json").read_bytes()
    assert {name.rpartition(".")[2] for name in repo.files} == {"json", "safetensors", "md"}
    secrets = [WRITE_TOKEN, str(tmp_path), os.environ["VISP_CACHE"], *(row["text"] for row in posts)]
    assert not [
        (name, secret) for name, content in repo.files.items() for secret in secrets if secret.encode() in content
    ]
    local, pushed = (SarcasmGenerator.from_pretrained(name) for name in (tmp_path / "run/model", "lab/model"))
    assert pushed.batch(posts[:2], seed=0) == local.batch(posts[:2], seed=0)

    # The same run goes on in its repository. One that starts again is another, and is refused before it deletes.
    visp(*SMOKE, *flags, "--use_peft", "--sft_save_steps", 2, "--output_dir", tmp_path / "run")
    assert "another run's model" in refused(*SMOKE, *flags, "--output_dir", tmp_path / "run", "--overwrite_output_dir")
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.mark.slow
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
    visp("push", run, "lab/run")
    table = write_lines(tmp_path / "posts.jsonl", posts[:2])
    with monkeypatch.context() as anonymous:
        anonymous.delenv("HF_TOKEN")
        assert "Cannot load the model `lab/dip`" in refused("score", "--reward", "lab/dip", "--data", table)
    local = visp("score", "--reward", run / "reward", "--data", table).out
    for name in ("lab/dip", "lab/run/reward", f"lab/run/reward@{hub.repos['lab/run'].sha}"):
        assert visp("score", "--reward", name, "--data", table).out == local
    assert b"--reward lab/run/reward " in hub.repos["lab/run"].files["reward/README.md"]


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
        (WRITE_TOKEN, ["others/model"], "You have no rights in this namespace"),
        (WRITE_TOKEN, ["not a name"], "Cannot write to not a name"),
        (WRITE_TOKEN, ["lab/public", "--hub_private_repo"], "exists and is public"),
        (WRITE_TOKEN, ["lab/public"], "--hub_private_repo false"),
        (WRITE_TOKEN, ["lab/taken"], "--hub_replace"),
        (
            WRITE_TOKEN,
            ["lab/taken", "--hub_replace", "--use_peft", "--text_model", "lab/taken"],
            "weights that it needs",
        ),
    ],
)
def test_the_token_and_the_repo_are_checked_before_training(refused, hub, tmp_path, monkeypatch, token, flags, message):
    hub.repos["lab/public"] = Repo(private=False)
    hub.repos["lab/taken"] = Repo(True, {"pytorch_model.bin": b"weights"})
    monkeypatch.setenv("HF_TOKEN", token)
    assert message in refused(*SMOKE, "--output_dir", tmp_path / "run", "--push_to_hub", "--hub_model_id", *flags)
    assert not (tmp_path / "run").exists()


def test_a_new_repository_is_private_unless_asked(visp, refused, hub, tmp_path):
    run = small_run(tmp_path / "run", 1, "one")
    for name, flags in enumerate(
        [[], ["--private"], ["--hub_private_repo"], ["--public"], ["--hub_private_repo", "False"]]
    ):
        visp("push", run, f"lab/m{name}", *flags)
    assert [repo.private for repo in hub.repos.values()] == [True, True, True, False, False]
    assert "is public" in visp("push", run, "lab/m3").err
    assert "exists and is public" in refused("push", run, "lab/m3", "--private")
    assert "stays so" in visp("push", run, "lab/m0", "--public").err


def test_a_busy_hub_is_tried_again_and_a_failure_keeps_its_reason(visp, refused, hub, tmp_path):
    model = small_model(tmp_path / "model", 1)
    for faults in ([403, 500], [500, 502, 503, 500]):
        hub.commit_faults = list(faults)
        message = refused("push", model, "lab/model")
        assert "Refused" in message and "Request ID" not in message and "Nothing is lost" in message
        assert hub.commit_faults == [500]
    hub.commit_faults = [429, 500]
    visp("push", model, "lab/model")
    assert value_in(hub.repos["lab/model"].files) == 1


@pytest.mark.parametrize(
    ("faults", "waits"),
    [
        ([(429, {"RateLimit": '"api";r=0;t=287', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})], [288]),
        ([(429, {"RateLimit": '"api";r=0;t=9000'}), (503, {"Retry-After": 7})], [301, 8]),
        ([(500, {"RateLimit": '"api";r=499;t=287'}), 408, "drop"], [1, 2, 4]),
        ([429] * 5, [10, 20, 40, 80, 160]),
        (["late"], [1]),
    ],
)
def test_the_wait_is_the_one_that_the_hub_asks_for(hub, tmp_path, monkeypatch, faults, waits):
    slept, hub.commit_faults = [], list(faults)
    monkeypatch.setattr(retrying, "RETRY_SECONDS", RETRY_SECONDS)
    monkeypatch.setattr(retrying, "time", SimpleNamespace(sleep=slept.append))
    uploader(run_id=None).push(small_model(tmp_path / "model", 1))
    assert slept == waits and value_in(hub.repos["lab/model"].files) == 1


def test_a_timeout_is_tried_again_even_inside_a_transfers_error(monkeypatch):
    monkeypatch.setattr(retrying, "RETRY_SECONDS", (0, 0))
    wrapped = RuntimeError("Error while uploading")
    wrapped.__cause__ = httpx2.WriteTimeout("timed out")
    assert retrying.retried(Mock(side_effect=[httpx2.ReadTimeout("timed out"), wrapped, "sent"])) == "sent"


def test_a_run_that_pushes_is_told_of_its_quota_and_its_history_stays(hub, tmp_path, caplog):
    with caplog.at_level("INFO", "visp_trl"), uploader(push_to_hub=True) as sender:
        for step in (1, 2):
            sender.try_push_checkpoint(small_model(tmp_path / f"run/sft/checkpoint-{step}", step), "sft")
    assert caplog.text.count("counts against your storage quota") == 1 and "cannot be undone" in caplog.text
    assert len(hub.repos["lab/model"].history) == 2


def test_an_earlier_rewards_card_goes_up_without_its_sources_and_an_adapter_without_its_path(tmp_path):
    figures = "6 pairs: reward 50.0% (18.8% to 81.2%), baseline 50.0% (18.8% to 81.2%)\n"
    by_source = f"  alice@corp.example, {figures}  1 High St,\nLeeds, {figures}"
    folder = small_model(
        tmp_path / "reward", 1, **{"adapter_config.json": {"base_model_name_or_path": "/home/me/base"}}
    )
    (folder / "README.md").write_text(f"  A note.\nvalidation, {figures}{by_source}test, {figures}{by_source}")
    sent = contents(folder, "lab/reward")
    assert sent["README.md"].decode() == f"  A note.\nvalidation, {figures}test, {figures}"
    assert json.loads(sent["adapter_config.json"]) == {"base_model_name_or_path": "base (local)"}


def test_a_failed_upload_does_not_end_the_run(hub, tmp_path, caplog):
    run, hub.commit_faults = small_run(tmp_path / "run", 1, "one"), ["drop"] * 3
    with uploader() as sender:
        sender.try_push(run / "sft", "sft")
        sender.try_push(run / "model")
    assert caplog.text.count("Nothing is lost") == 1
    assert value_in(hub.repos["lab/model"].files) == 1


def test_checkpoints_go_up_in_the_background_though_they_are_deleted(hub, tmp_path):
    hub.accepting.clear()
    with uploader() as sender:
        for step in range(1, 7):
            checkpoint = small_model(tmp_path / f"run/sft/checkpoint-{step}", step)
            sender.try_push_checkpoint(checkpoint, "sft")
            shutil.rmtree(checkpoint)
        assert not hub.repos["lab/model"].files
        assert len(list(tmp_path.glob("run/.upload*"))) <= 3
        hub.accepting.set()
    repo = hub.repos["lab/model"]
    assert [value_in(files, "sft/") for files in [*repo.earlier.values(), repo.files] if files][-2:] == [5, 6]
    assert not list(tmp_path.glob("run/.upload*"))


def test_a_stopped_run_does_not_wait_and_sends_its_stages_when_it_goes_on(hub, tmp_path):
    run, before = small_run(tmp_path / "run", 1, "one", ["reward", "sft", "model"]), set(threading.enumerate())
    hub.accepting.clear()
    with pytest.raises(Interrupted), uploader() as sender:
        sender.try_push(run / "reward", "reward")
        sender.try_push(run / "sft", "sft")
        raise Interrupted
    files = hub.repos["lab/model"].files
    assert not files
    hub.accepting.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "uploads":
            thread.join()
    assert "sft/model.safetensors" not in files
    with uploader() as sender:
        sender.try_push(run / "model")
    assert [value_in(files, place) for place in ("reward/", "sft/", "")] == [1, 1, 1]


def test_another_runs_model_is_replaced_only_when_asked(visp, refused, hub, tmp_path):
    first = small_run(tmp_path / "first", 1, "one")
    small_model(first / "reward", 5)
    second = small_run(tmp_path / "second", 2, "two")
    with uploader() as sender:
        sender.try_push_checkpoint(small_model(first / "sft/checkpoint-1", 7), "sft")
    shutil.rmtree(first / "sft/checkpoint-1")
    assert "lab/model/sft holds another run's" in refused("push", second, "lab/model")
    visp("push", first, "lab/model")
    visp("push", first / "model", "lab/model")
    assert "another run's" in refused("push", first / "reward", "lab/model")

    files = hub.repos["lab/model"].files
    files |= {"adapter_config.json": b"{}", "LICENSE": b"mine"}
    visp("push", second, "lab/model", "--hub_replace")
    assert (value_in(files), value_in(files, "sft/"), files["LICENSE"]) == (2, 2, b"mine")
    assert not [name for name in files if name.startswith(("reward/", "adapter_"))]
    assert "another run's" in refused("push", first, "lab/model")


def test_a_model_with_no_run_id_is_known_by_its_weights(visp, refused, hub, tmp_path):
    for copy in ("one", "its copy"):
        visp("push", small_run(tmp_path / copy, 1, None), "lab/model")
    other, files = small_run(tmp_path / "other", 2, None), hub.repos["lab/model"].files
    assert "another run's" in refused("push", other, "lab/model")
    visp("push", other, "lab/model", "--hub_replace")
    assert (value_in(files), value_in(files, "sft/")) == (2, 2)


def test_an_adapter_loads_by_its_id_on_the_base_that_it_was_trained_on(visp, hub, run, tmp_path):
    visp("push", run / "sft", "lab/base")
    adapted = add_lora(VispModel.from_pretrained("lab/base"), LoraConfig(init_lora_weights=False))
    save_policy(adapted, tmp_path / "adapter")
    visp("push", tmp_path / "adapter", "lab/adapter")
    visp("push", run / "ppo", "lab/base", "--hub_replace")
    expected, loaded = adapted.merge_and_unload().state_dict(), VispModel.from_pretrained("lab/adapter").state_dict()
    assert expected.keys() == loaded.keys()
    assert all(torch.equal(loaded[name], weight) for name, weight in expected.items())


def test_of_two_runs_that_start_together_the_later_replaces_nothing(hub, tmp_path):
    early, late = uploader("one"), uploader("two")
    early.push(small_model(tmp_path / "one", 1))
    with pytest.raises(UserError, match="another run's"):
        late.push(small_model(tmp_path / "two", 2))
    assert value_in(hub.repos["lab/model"].files) == 1


@pytest.mark.parametrize(
    ("base", "message"), [("Lab/base/sft@abc", "weights that it needs"), ("/models/base", "Nobody could load")]
)
def test_an_adapter_needs_its_base(refused, hub, tmp_path, base, message):
    adapter = small_model(
        tmp_path / "adapter", 1, **{"adapter_base.json": {"format_version": 1, "base": {"policy": base}}}
    )
    assert message in refused("push", adapter, "lab/base", "--hub_replace")
    assert not hub.repos


def test_damaged_weights_are_not_uploaded(refused, hub, tmp_path):
    model = small_model(tmp_path / "model", 1)
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-1])
    assert str(model) in refused("push", model, "lab/model")
    assert not hub.repos["lab/model"].files


def test_a_stock_folder_comes_back_whole_and_loses_only_its_paths(visp, hub, tmp_path):
    names = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "learnt.json"]
    names += ["generation_config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "spm.model"]
    kept = {name: {"eos_token": "/end", "prompt": "/no_think C:\\x", "id2label": {"0": "/a/b"}} for name in names}
    private = {"_name_or_path": str(tmp_path / "base"), "extractors": {"objects": f"detr:{tmp_path}/own"}}
    model = small_model(tmp_path / "model", 1, **kept, **{"visp_processor.json": private, "samples.json": {}})
    shutil.copy(model / "model.safetensors", model / "value_head.safetensors")
    visp("push", model, "lab/model")
    back = local_folder("lab/model")
    for name in [*names, "value_head.safetensors"]:
        assert (back / name).read_bytes() == (model / name).read_bytes()
    assert json.loads((back / "visp_processor.json").read_text()) == {
        "_name_or_path": "base (local)",
        "extractors": {"objects": "detr:own (local)"},
    }
    assert not (back / "samples.json").exists()


def test_a_pushed_vision_language_model_writes_the_same(visp, hub, posts, tmp_path):
    model, processor = tiny_vlm()
    save_policy(model, tmp_path / "sft")
    processor.save_pretrained(tmp_path / "sft")
    export_policy(tmp_path / "sft", tmp_path / "model", processor, as_adapter=False)
    visp("push", tmp_path / "model", "lab/model")
    assert files_of(local_folder("lab/model")).keys() == files_of(tmp_path / "model").keys()
    written = [
        SarcasmGenerator.from_pretrained(name).batch(posts[:1], k=1, seed=0)
        for name in ("lab/model", tmp_path / "model")
    ]
    assert written[0] == written[1]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2@v1", ("gpt2", "", "v1")),
        ("lab/model/ranker/0", ("lab/model", "ranker/0", None)),
        ("lab/model/reward@refs/pr/3", ("lab/model", "reward", "refs/pr/3")),
        ("lab/model@v1/reward", ("lab/model", "reward", "v1")),
        ("lab/model@refs/pr/3", ("lab/model", "", "refs/pr/3")),
        ("runs/mistyped/model", None),
        ("lab/model/../other", None),
        ("/lab/model", None),
    ],
)
def test_the_forms_of_a_hub_id(tmp_path, monkeypatch, name, parts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert HubId.parse(name) == parts


def test_a_pinned_id_outlives_a_later_push(visp, hub, tmp_path, monkeypatch):
    tiny = locate("tiny:bert")
    hub.repos["lab/base"] = repo = Repo(True, files_of(tiny) | files_of(tiny, "sft/"))
    names = [pinned("lab/base"), pinned("lab/base/sft")]
    assert names == [f"lab/base@{repo.sha}", f"lab/base/sft@{repo.sha}"]
    visp("push", small_model(tmp_path / "later", 1), "lab/base", "--hub_replace")
    stock_weight = AutoModel.from_pretrained(tiny).pooler.dense.weight
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for name in names:
            assert torch.equal(load_weights(AutoModel, name).pooler.dense.weight, stock_weight)
            assert load_config(name).vocab_size == len(load_tokenizer(name))
            assert pinned(name) == name
    monkeypatch.chdir(tmp_path)
    assert (pinned("later"), pinned("tiny:bert")) == (str(tmp_path / "later"), "tiny:bert")


@pytest.mark.parametrize(("name", "reason"), [("lab/base@v9", "Invalid rev id: v9"), ("lab/base/ppo", "no model at")])
def test_a_wrong_revision_or_subfolder_is_named(hub, name, reason):
    hub.repos["lab/base"] = Repo(True, files_of(locate("tiny:bert")))
    with pytest.raises(UserError, match=reason):
        load_config(name)


@pytest.mark.parametrize("name", ["lab/old", "lab/old@main"])
def test_bin_weights_on_the_hub_ask_for_no_conversion(hub, tmp_path, monkeypatch, name):
    asked, files = [], files_of(locate("tiny:bert"))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *given, **_: asked.append(given))
    torch.save(load(files.pop("model.safetensors")), tmp_path / "weights")
    hub.repos["lab/old"] = Repo(False, files | {"pytorch_model.bin": (tmp_path / "weights").read_bytes()})
    scores = [
        load_rewards([f"relevance:{model}"]).score([{"target": "rain"}], [""], ["oh good"], None).total
        for model in (name, "tiny:bert")
    ]
    assert scores[0] == pytest.approx(scores[1])
    assert not asked


def test_a_saved_model_cannot_make_its_reader_unpickle(run, posts, tmp_path):
    folder = shutil.copytree(run / "model", tmp_path / "model")
    saved = json.loads((folder / "visp_processor.json").read_text())
    (folder / "visp_processor.json").write_text(json.dumps(saved | {"extractors": {"objects": "yolo:weights.pt"}}))
    with pytest.raises(UserError, match="--objects_extractor yolo:WEIGHTS"):
        SarcasmGenerator.from_pretrained(folder)(posts[0]["image"], "it")
