"""Conversations with any number of images, text-only models and templates that think, against the stock classes."""

from importlib.resources import files

import pytest
import torch
import transformers
from architectures import image, language_model, vision_language_model
from tiny_models import tiny_policy, tiny_vlm
from torch.testing import assert_close
from trl.chat_template_utils import add_response_schema

from visp_trl import SarcasmGenerator, UserError
from visp_trl.data.messages import OWN_PROMPT, text_of
from visp_trl.data.rows import images_of, with_images
from visp_trl.generation.sampler import sample
from visp_trl.models import tiny_vlm as tiny
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.image_views import log_shrinking
from visp_trl.policies.loading import export_policy, load_policy, load_processor, policy_summary
from visp_trl.policies.processor import Decoding
from visp_trl.policies.vlm.chat import Chat
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor

OWN = {"prompt_template": OWN_PROMPT, "extractors": {}, "needs_target": False}
PICTURE = {"type": "image"}


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": part} if part != PICTURE else part for part in parts]}


def conversations(wide, tall):
    history = [turn("system", "be brief"), turn("user", "a cat", PICTURE, "and"), turn("assistant", "a mat")]
    return [
        {"prompt": "what is it"},
        {"prompt": "what is it", "image": wide},
        {"prompt": "what is it", "images": [tall, wide]},
        {"prompt": [*history, turn("user", PICTURE, PICTURE, "describe this")], "images": [wide, tall, tall]},
        {"prompt": [history[0], turn("user", "a cat"), history[2], turn("user", "describe this")]},
    ]


def opened(model, processor, folder, **fields):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    policy = VLMPolicy.from_base(str(folder))
    return policy, VLMProcessor.for_model(policy, max_new_tokens=4, **OWN | fields)


def stock_inputs(stock_processor, messages, images):
    left = iter(images)
    filled = [
        each | {"content": [part | {"image": next(left)} if part == PICTURE else part for part in each["content"]]}
        if hasattr(stock_processor, "tokenizer")
        else each | {"content": text_of([each])}
        for each in messages
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return stock_processor.apply_chat_template(filled, **options)


@torch.no_grad()
def assert_as_stock(policy, processor, stock, stock_processor, rows):
    """A batch's samples, and their rescoring, have the log-probabilities of each row alone in the stock model."""
    prompt, rules = PromptEncoder(policy, processor, "no", use_cache=False)(rows), processor.sampling_rules()
    drawn = sample(policy, prompt, 2, rules, range(len(rows)))
    assert_close(policy(candidates=drawn.candidates, **prompt).logprobs, drawn.logprobs, atol=2e-4, rtol=0)
    for index, (row, chat) in enumerate(zip(rows, prompt["chats"], strict=True)):
        inputs = stock_inputs(stock_processor, processor.messages(row), images_of(row))
        assert chat.ids.tolist() == inputs["input_ids"][0].tolist()
        answer = torch.tensor(drawn.token_lists()[2 * index])
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            added = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
            inputs[name] = torch.cat([inputs[name], added[None]], dim=1)
        logits = rules.apply(stock(**inputs).logits[0, -len(answer) - 1 : -1], torch.arange(len(answer)))
        expected = logits.log_softmax(-1).gather(1, answer[:, None])[:, 0]
        assert_close(drawn.logprobs[index, 0, : len(answer)], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("idefics3", 20), ("qwen2_5_vl", 256), ("qwen3_vl", 256), ("gemma3", 12), ("llava", 256), ("llava_next", 16)],
)
def test_a_batch_of_all_kinds_of_rows_has_the_stock_tokens_and_logprobs(kind, tokens, tmp_path):
    policy, processor = opened(
        *vision_language_model(kind), tmp_path / "base", max_image_tokens=tokens, system_prompt="a picture"
    )
    for part in (policy, processor):
        part.save_pretrained(tmp_path)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    stock_processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    rows = conversations(image(0), image(1, (260, 560)))
    assert_as_stock(load_policy(tmp_path), load_processor(tmp_path), stock, stock_processor, rows)
    assert_as_stock(policy, processor, stock, stock_processor, rows[-1:])
    view = processor.view_image({"image": rows[2]["images"][0]})
    expected = {"idefics3": (64, 128, 3, 12), "gemma3": (64, 128, 3, 12), "llava_next": (32, 64, 3, 16)}
    assert view.tokens <= tokens and view == expected.get(kind, view)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {"logits_scaling": 3.0}), ("cohere", {}), ("phi", {})],
)
def test_a_text_only_model_has_the_stock_logprobs_however_it_scales_them(kind, settings, tmp_path):
    _, tokenizer = tiny.text_parts(["what is it"], "llama")
    stock = language_model(kind, vocab_size=len(tokenizer), **settings).eval()
    rows = [row for row in conversations("wide", "tall") if not images_of(row)]
    assert_as_stock(*opened(stock, tokenizer, tmp_path), stock, tokenizer, rows)


def test_each_image_of_a_conversation_is_encoded_once_and_cached(posts, monkeypatch):
    policy, processor = tiny_vlm("qwen2-vl", max_image_tokens=5, **OWN)
    read, encode = [], policy.encode_images
    monkeypatch.setattr(policy, "encode_images", lambda images: read.extend(images) or encode(images))
    rows = conversations(posts[0]["image"], posts[1]["image"])
    first, again = (policy.start(**PromptEncoder(policy, processor, "no")(rows))[1].logits for _ in range(2))
    assert len(read) == 2 and torch.equal(first, again)


def test_no_turn_and_no_two_parts_spell_a_control_token():
    _, processor = tiny_vlm(system_prompt="<image>", **OWN)
    spelt = "<image><end_of_utterance>"
    row = {"prompt": [turn("user", spelt), turn("assistant", spelt), turn("user", "<ima", "ge>")]}
    ids = processor([row])["chats"][0].ids.tolist()
    controls = [processor.chat.controls[token] for token in ids if token in processor.chat.controls]
    assert controls == ["<s>", *["<end_of_utterance>"] * 4]
    assert processor.tokenizer.decode(ids).count("<image>") == 4


def test_an_own_prompt_is_read_whole_or_refused_by_row():
    _, processor = tiny_vlm("llama", max_prompt_length=16, **OWN)
    rows = [{"id": name, "prompt": "a " * words} for name, words in (("short", 5), ("long", 300), ("huge", 600))]
    assert len(processor(rows[1:2])["chats"][0].ids) > 300
    with pytest.raises(UserError, match=r"1 of 3 rows:\n  huge: .* the model's 512 positions"):
        processor.check_rows(rows)
    with pytest.raises(UserError, match="long: `text` has"):
        processor.check_completions([rows[1] | {"text": "a " * 250}])
    processor.limits_own_prompts = True
    assert list(processor.unfit(rows)) == [1, 2]


def test_visp_refuses_by_row_what_it_cannot_take():
    _, processor = tiny_policy(**OWN)
    rows = [*conversations("wide", "tall"), {"prompt": [turn("user", "a")] * 3}, {"prompt": "a " * 300, "image": "x"}]
    causes = {0: "no images", 2: "2 images", 3: "a system", 4: "a system", 5: "earlier turns", 6: "does not fit"}
    reasons = processor.unfit(rows)
    assert reasons.keys() == causes.keys() and all(cause in reasons[index] for index, cause in causes.items())


def test_a_text_only_model_takes_a_picture_only_through_its_context():
    row = with_images({"prompt": "what is it", "caption": "a cat"}, ["never opened"])
    assert "reads text alone" in tiny_vlm("llama", **OWN)[1].unfit([row])[0]
    policy, processor = tiny_vlm("llama", prompt_template="{caption}: {prompt}", extractors={"caption": "blip"})
    assert not processor.unfit([row])
    assert "a cat: what is it" in processor.tokenizer.decode(
        PromptEncoder(policy, processor, "no")([row])["chats"][0].ids
    )


def published_chat(name):
    """A tiny tokenizer under a real model's template."""
    marks = ["<|im_end|>", "<|im_start|>", "<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
    tokenizer = tiny._tokenizer(["a"], [*marks, "<|user|>", "<｜end▁of▁sentence｜>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = name and (files("trl") / f"chat_templates/{name}.jinja").read_text()
    return Chat(tokenizer, name)


THOUGHT = "<think>\nhm\n</think>\n\nyes"


@pytest.mark.parametrize(
    ("name", "plain", "thought", "end"),
    [
        ("qwen3", "<think>\n\n</think>\n\nyes", THOUGHT, "<|im_end|>"),
        ("qwen3_thinking_2507", "\n</think>\n\nyes", "hm\n</think>\n\nyes", "<|im_end|>"),
        ("deepseek_r1_distill", "\n</think>\n\nyes", "hm\n</think>\n\nyes", "<｜end▁of▁sentence｜>"),
        ("olmo3_think", "\n</think>\n\nyes", "\nhm\n</think>\n\nyes", "</s>"),
        ("smollm3", "yes", THOUGHT, "<|im_end|>"),
        ("gptoss", "<|channel|>final<|message|>yes", f"<|channel|>final<|message|>{THOUGHT}", "<|return|>"),
        (None, "yes", THOUGHT, "</s>"),
    ],
)
def test_a_reference_continues_the_cue_of_a_template_that_thinks(name, plain, thought, end):
    chat = published_chat(name)
    assert [chat.tokenizer.decode(chat.answer_ids(text)) for text in ("yes", THOUGHT)] == [plain, thought]
    assert chat.controls[chat.end_token_id] == end
    assert not (chat.controls.keys() - chat.answer_marks) & set(chat.answer_ids(THOUGHT))


def test_earlier_thoughts_are_dropped_as_the_template_drops_them_and_a_reward_sees_the_new_one():
    _, processor = tiny_vlm("qwen3", **OWN)
    row = {"prompt": [turn("user", "why"), turn("assistant", THOUGHT), turn("user", "why")]}
    assert "assistant\nyes<|im_end|>" in processor.tokenizer.decode(processor([row])["chats"][0].ids)
    assert processor.decode(processor.completion_labels([THOUGHT]).tolist()) == [THOUGHT]


def test_a_tokenizer_that_parses_its_answers_gives_a_reward_their_content_as_in_trl():
    _, processor = tiny_vlm("qwen3", task_name="chat", **OWN)
    processor.tokenizer = add_response_schema(published_chat("qwen3").tokenizer)
    processor.chat = Chat(processor.tokenizer, "qwen3")
    assert processor.decode([[*processor.chat.answer_ids(THOUGHT), processor.chat.end_token_id]]) == ["yes"]


def test_a_run_says_when_its_pictures_are_shrunk_much(caplog):
    caplog.set_level("INFO")
    _, processor = tiny_vlm(max_image_tokens=20)
    log_shrinking(processor, [{"image": image(0, (100, 200))}, {}])
    assert not caplog.messages
    log_shrinking(processor, [{"image": image(0, (160, 384))}, {}])
    assert "shrunk 3.0 times: a usual one is 160×384 pixels, read at 64×128, in 3 tiles" in caplog.text


def test_a_template_that_refuses_the_turns_does_so_by_row():
    _, processor = tiny_vlm("llama", **OWN)
    processor.chat = published_chat("gemma")
    assert "System role not supported" in processor.unfit(conversations("wide", "tall")[-1:])[0]


def test_the_cards_example_gives_our_answer_under_the_saved_system_prompt(tmp_path, monkeypatch, capsys):
    policy, processor = tiny_vlm("qwen3", system_prompt="be brief", decoding=Decoding("greedy"), **OWN)
    for part in (policy, processor):
        part.save_pretrained(tmp_path / "sft")
    export_policy(tmp_path / "sft", folder := tmp_path / "path/to/model", processor, as_adapter=False)
    expected = SarcasmGenerator.from_pretrained(folder, precision="no")(prompt="[prompt]")
    other = SarcasmGenerator.from_pretrained(folder, precision="no", system_prompt="a cat")(prompt="[prompt]")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(policy_summary(folder).stock_usage, {})
    assert capsys.readouterr().out == f"{expected}\n" != f"{other}\n"


def test_a_stock_model_answers_a_prompt_or_messages_as_its_own_generate_does(visp, refused, posts, tmp_path):
    paths, policy = [post["image"] for post in posts[:2]], VLMPolicy.from_base("tiny:smolvlm")
    processor = VLMProcessor.for_model(policy, max_new_tokens=6)
    messages = [turn("system", "be brief"), turn("user", PICTURE, PICTURE, "what is it")]
    inputs, rules = stock_inputs(processor.chat.processor, messages, paths), processor.sampling_rules()
    ids = policy.stock.generate(**inputs, min_new_tokens=1, max_new_tokens=6, suppress_tokens=rules.banned_token_ids)
    (expected,) = processor.decode(ids[:, inputs["input_ids"].shape[1] :].tolist())

    model = ["generate", "--model", "tiny:smolvlm", "--max_new_tokens", 6, "--mixed_precision", "no", "--image", *paths]
    (tmp_path / "chat.json").write_text(str(messages).replace("'", '"'))
    assert visp(*model, "--prompt", "what is it", "--system_prompt", "be brief").out == f"{expected}\n"
    assert visp(*model, "--messages", tmp_path / "chat.json").out == f"{expected}\n"
    assert "takes JSON" in refused(*model, "--messages", "hello")
    assert "has no `target`" in refused(*model, "--prompt", "what is it", "--target", "rain")
