"""The models that a policy can start from, and what it then saves: adapters, quantised models and odd tokenizers."""

import json
import shutil

import peft
import pytest
import torch
import transformers as T
from fake_hub import Repo
from PIL import Image
from tiny_models import tiny_policy, tiny_vlm
from torch.testing import assert_close

from visp_trl import UserError, VispModel, load_settings
from visp_trl.models.pretrained import locate
from visp_trl.pipeline.policies import check_policy, starting_policy
from visp_trl.policies.loading import export_policy, load_policy, load_processor, open_policy, policy_summary
from visp_trl.policies.lora import add_lora, save_policy
from visp_trl.policies.reward_model import VLMRewardModel
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.storage import STAMP

load = T.AutoModelForImageTextToText.from_pretrained


@pytest.fixture
def base(tmp_path):
    return str(shutil.copytree(locate("tiny:smolvlm"), tmp_path / "base"))


def logits(model):
    return model.eval()(input_ids=torch.arange(20, 30)[None]).logits.detach()


def started(**flags):
    settings = load_settings("smoke", **flags)
    policy, processor = starting_policy(settings)
    check_policy(settings, policy, processor)
    return policy, processor


def saved_adapter(name, folder, **options):
    """Ours, as a stage leaves it. Returns the model."""
    policy = VLMPolicy.from_base(name)
    processor = VLMProcessor.for_model(policy, max_new_tokens=2, extractors={})
    save_policy(add_lora(policy, peft.LoraConfig(r=2, init_lora_weights=False, **options)), folder)
    processor.save_pretrained(folder)
    return policy.stock, processor


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}]
)
def test_a_policy_starts_from_an_adapter_that_peft_saved(options, base, tmp_path):
    tied = load(base)
    tied.config.tie_word_embeddings = True
    tied.tie_weights()
    tied.save_pretrained(base)
    tuned = peft.get_peft_model(load(base), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter")
    started(policy_model=tmp_path / "adapter")[0].save_pretrained(tmp_path / "saved")
    assert_close(logits(load(tmp_path / "saved")), logits(tuned), atol=1e-4, rtol=0)


def test_an_adapter_brings_its_new_tokens(base, tmp_path):
    model, tokenizer = load(base), T.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<tag{number}>" for number in range(8)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    policy, processor = started(policy_model=tmp_path / "adapter")
    assert_close(logits(policy.stock), logits(tuned), atol=1e-4, rtol=0)
    assert processor.tokenize_completions(["<tag7>"])[0][-1] == len(tokenizer) - 1


def test_an_adapter_that_cannot_be_used_is_refused(base, tmp_path):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(load(base), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    with pytest.raises(UserError, match="adapter itself"):
        started(policy_model=adapter, use_peft=True, lora_export="adapter")
    saved = json.loads((adapter / "adapter_config.json").read_text())
    for change, message in {"target_modules": "does not fit its base", "base_model_name_or_path": "neither a"}.items():
        value = ["v_proj"] if change == "target_modules" else str(tmp_path / "gone")
        (adapter / "adapter_config.json").write_text(json.dumps(saved | {change: value}))
        with pytest.raises(UserError, match=message):
            started(policy_model=adapter)


def test_an_adapter_whose_base_does_not_load_says_where_that_is_named(base, tmp_path):
    peft.get_peft_model(load(base), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    (tmp_path / "base/config.json").unlink()
    with pytest.raises(
        UserError, match=r"adapter` is an adapter.*adapter_config\.json.*Cannot load the model `.*base`"
    ):
        started(policy_model=tmp_path / "adapter")


@pytest.mark.parametrize("saved", ["adapter", "whole"])
def test_a_model_tuned_elsewhere_generates_at_the_resolution_of_its_training(saved, base, tmp_path, hub):
    image, stock = Image.new("RGB", (200, 200)), T.AutoProcessor.from_pretrained(base)
    image.save(path := tmp_path / "image.png")
    model = load(base)
    if saved == "adapter":
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / saved)
    else:
        T.Trainer(model, T.TrainingArguments(tmp_path / saved, use_cpu=True), processing_class=stock).save_model()

    def tiles(name, **prompting):
        return open_policy(name, "no", torch.device("cpu"), prompting)[1].view_image({"image": str(path)}).tiles

    assert (
        tiles(tmp_path / saved) == stock(text="<image>", images=[image], return_tensors="pt").pixel_values.shape[1] == 5
    )
    assert tiles(tmp_path / saved, max_image_tokens=256) == tiles(base) == 1
    hub.repos["lab/tuned"] = Repo(False, {file.name: file.read_bytes() for file in (tmp_path / saved).iterdir()})
    assert tiles("lab/tuned") == 5


def test_our_adapter_loads_by_its_folder_alone(base, tmp_path):
    trained, _ = saved_adapter(base, folder := tmp_path / "adapter")
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == base
    ours = (load_policy(folder).stock, started(policy_model=folder)[0].stock)
    for model in (load(folder), peft.AutoPeftModel.from_pretrained(folder), *ours):
        assert_close(logits(model), logits(trained), atol=1e-4, rtol=0)


def test_the_cards_example_loads_all_of_dora_on_the_model_that_it_was_trained_on(posts, tmp_path, monkeypatch):
    policy, processor = tiny_vlm()
    policy.save_pretrained(tmp_path / "tuned")
    processor.save_pretrained(tmp_path / "tuned")
    trained, _ = saved_adapter(str(tmp_path / "tuned"), tmp_path / "sft", use_dora=True)
    export_policy(tmp_path / "sft", tmp_path / "path/to/model", processor, as_adapter=True)
    summary = policy_summary(tmp_path / "path/to/model")
    assert summary.sources == {"policy_model": "tuned (local)"} and str(tmp_path) not in summary.stock_usage
    monkeypatch.chdir(tmp_path)
    shutil.copy(posts[0]["image"], "photo.jpg")
    exec(summary.stock_usage, made := {})
    assert_close(logits(made["writer"].model), logits(trained), atol=1e-4, rtol=0)


def test_a_model_that_was_published_in_4_bits_is_exported_whole(base, posts, tmp_path):
    bits = T.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.vision_model"])
    load(locate("tiny:smolvlm"), device_map={"": "cpu"}, quantization_config=bits).save_pretrained(base)
    with pytest.raises(UserError, match="Add --use_peft"):
        started(policy_model=base)
    trained, processor = saved_adapter(base, tmp_path / "sft")
    export_policy(tmp_path / "sft", tmp_path / "model", processor, as_adapter=False)
    assert "quantization_config" not in (tmp_path / "model/config.json").read_text()
    assert_close(logits(load(tmp_path / "model")), logits(trained), atol=1e-3, rtol=0)

    scorer = VLMRewardModel.from_base(base, "no", lora_r=2, plain_text=False, extractors={})
    for weight in (weight for weight in scorer.model.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.1)
    expected = scorer(posts[:2])
    scorer.export(tmp_path / "reward")
    exported = VLMRewardModel.from_pretrained(tmp_path / "reward", torch.device("cpu"), "no")
    assert exported.policy.config.scores_comments
    assert_close(exported(posts[:2]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("flag", "model", "message"), [("policy_model", "smolvlm", "with awq"), ("text_model", "bart", "is quantised")]
)
def test_other_quantised_models_are_refused_before_they_load(flag, model, message, tmp_path):
    config = T.AutoConfig.from_pretrained(locate(f"tiny:{model}"))
    config.quantization_config = {"quant_method": "awq"}
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        started(use_peft=True, **{flag: tmp_path})


def test_a_template_that_only_the_tokenizer_holds(base, posts, tmp_path):
    file, config = tmp_path / "base/chat_template.jinja", tmp_path / "base/tokenizer_config.json"
    saved, template = json.loads(config.read_text()), file.read_text()
    file.unlink()
    config.write_text(json.dumps(saved | {"chat_template": template}))
    started(policy_model=base)[1].save_pretrained(tmp_path / "saved")
    assert T.AutoProcessor.from_pretrained(tmp_path / "saved").chat_template == template
    config.write_text(json.dumps(saved | {"chat_template": "{{ 'User: ' + messages[0].content }}"}))
    with pytest.raises(UserError, match="cannot take an image"):
        started(policy_model=base)


def test_an_ordinary_added_token_is_text_and_a_pictures_mark_is_not(base):
    tokenizer = T.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<think>", "<row_1_col_1>"])
    tokenizer.save_pretrained(base)
    think, tile = tokenizer.convert_tokens_to_ids(["<think>", "<row_1_col_1>"])
    _, processor = started(policy_model=base)
    banned, (ids,) = (
        processor.sampling_rules().banned_token_ids,
        processor.tokenize_completions(["<think>so <row_1_col_1>"]),
    )
    assert think not in banned and tile in banned and think in ids and tile not in ids
    assert processor.decode([ids]) == ["<think>so <row_1_col_1>"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_image_tokens": 64}, "is for a --policy_model"),
        ({"policy_model": "tiny:llama", "max_image_tokens": 512}, "reads text alone"),
        ({"policy_model": "tiny:gemma3", "mixed_precision": "fp16"}, "overflows in fp16. Use --mixed_precision bf16"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        started(**flags)


def test_a_saved_policy_keeps_its_limits_unless_the_user_gives_others(base, tmp_path):
    saved_adapter(base, tmp_path / "sft")
    flags = {"sft_model": tmp_path / "sft", "use_peft": True}
    assert started(**flags)[1].max_new_tokens == 2
    _, processor = started(**flags, max_new_tokens=20, max_image_tokens=20)
    assert (
        processor.sampling_rules().max_new_tokens == 20 and processor.chat.processor.image_processor.do_image_splitting
    )


def test_an_old_model_that_is_saved_again_has_todays_stamp(tmp_path):
    models = {VispModel: tiny_policy()[0], DIPModel: DIPModel.from_parts("tiny:bert", "tiny:vit")}
    for kind, model in models.items():
        model.save_pretrained(folder := tmp_path / kind.__name__)
        old = json.loads((folder / "config.json").read_text()) | {"format_version": 1}
        del old["visp_trl_version"]
        (folder / "config.json").write_text(json.dumps(old))
        kind.from_pretrained(folder).save_pretrained(tmp_path / "again")
        assert json.loads((tmp_path / "again/config.json").read_text()).items() >= STAMP.items()


def test_a_saved_processor_knows_its_models_room(base, tmp_path):
    _, processor = saved_adapter(base, tmp_path / "vlm")
    model, visp_processor = tiny_policy()
    for part in (model, visp_processor):
        part.save_pretrained(tmp_path / "visp")
    assert (load_processor(tmp_path / "vlm").positions, load_processor(tmp_path / "visp").positions) == (512, 298)
    assert (processor.positions, visp_processor.positions) == (512, 298)
    assert json.loads((tmp_path / "vlm/visp_processor.json").read_text()).items() >= STAMP.items()
