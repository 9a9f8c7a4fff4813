"""Each vision-language architecture against its own stock `forward`, `generate` and processor."""

from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from tiny_models import tiny_vlm
from torch.testing import assert_close

from visp_trl import UserError
from visp_trl.engine.images import features_by_image
from visp_trl.generation.beams import beam_search
from visp_trl.generation.sampler import sample
from visp_trl.models import kernels
from visp_trl.models.kernels import attention_by_products as by_products
from visp_trl.models.tiny_vlm import FAMILIES
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.distribution import Targets
from visp_trl.policies.lora import add_lora
from visp_trl.policies.vlm.chat import user_turn
from visp_trl.policies.vlm.model import VLMPolicy


@pytest.fixture
def rows(posts):
    """Pictures and prompts of unequal size."""
    sizes = [(64, 64), (200, 70), (40, 100)]
    return [
        row | {"image": Image.open(row["image"]).convert("RGB").resize(size), "ocr": "so late " * index}
        for index, (row, size) in enumerate(zip(posts, sizes, strict=False))
    ]


def stock_pair(name, frozen=False):
    """Our policy, and a separately loaded stock model with the same weights."""
    policy, processor = tiny_vlm(name, frozen, max_new_tokens=20)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(policy.stock.name_or_path)
    stock.load_state_dict(policy.state_dict())
    return policy, processor, stock


def stock_inputs(processor, chats, side, **options):
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    padding = {"padding": True, "padding_side": side}
    return processor.chat.processor.apply_chat_template(chats, processor_kwargs=padding, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_and_gradients_equal_the_models_own_forward_on_padded_rows(name, rows):
    policy, processor, stock = stock_pair(name)
    comments = [["Oh great, more rain.", "Oh great.", row["text"], "Oh great."] for row in rows]
    labels = processor.completion_labels([text for texts in comments for text in texts]).unflatten(0, (3, 4))
    ours = policy(candidates=Targets(labels.clamp(min=0), labels >= 0), **processor(rows)).logprobs.flatten(0, 1)

    chats = [
        [
            *user_turn(row["image"], processor.prompt(row)),
            {"role": "assistant", "content": [{"type": "text", "text": text}]},
        ]
        for row, texts in zip(rows, comments, strict=True)
        for text in texts
    ]
    inputs = stock_inputs(processor, chats, "right")
    logprobs = stock(**inputs).logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
    theirs = torch.zeros_like(ours)
    for place, (chat, row_labels) in enumerate(zip(chats, labels.flatten(0, 1), strict=True)):
        start = stock_inputs(processor, [chat[:1]], "right", add_generation_prompt=True)["input_ids"].shape[1]
        length = int((row_labels >= 0).sum())
        assert inputs["input_ids"][place, start : start + length].tolist() == row_labels[:length].tolist()
        theirs[place, :length] = logprobs[place, start - 1 : start - 1 + length]
    assert_close(ours, theirs, atol=1e-4, rtol=0)

    upstream = torch.randn_like(ours)
    ours.backward(upstream)
    theirs.backward(upstream)
    gradients = [{key: weight.grad for key, weight in model.named_parameters()} for model in (policy, stock)]
    assert all(gradient is not None for gradient in gradients[0].values())
    assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_and_beam_output_equal_generate(name, rows):
    policy, processor, stock = stock_pair(name, frozen=True)
    rules = processor.sampling_rules(top_k=1, min_new_tokens=1)
    chats = [user_turn(row["image"], processor.prompt(row)) for row in rows]
    inputs = stock_inputs(processor, chats, "left", add_generation_prompt=True)
    limits = {"min_new_tokens": 1, "max_new_tokens": 20, "suppress_tokens": list(rules.banned_token_ids)}

    def generated(**options):
        padded = stock.generate(**inputs, **limits, do_sample=False, **options)[:, inputs["input_ids"].shape[1] :]
        ends = rules.is_end(padded).long()
        return [row[keep].tolist() for row, keep in zip(padded, ends.cumsum(1) - ends == 0, strict=True)]

    assert sample(policy, processor(rows), 1, rules, range(3)).token_lists() == generated()
    assert beam_search(policy, processor(rows), 2, rules) == generated(num_beams=4, num_return_sequences=2)


@pytest.mark.parametrize("name", ["smolvlm", "qwen-vl", "gemma3"])
def test_users_text_stays_text(name, rows):
    _, processor = tiny_vlm(name, max_new_tokens=200)
    controls = processor.chat.controls
    spelt = "a " + "".join(controls.values())

    def control_tokens(row):
        return [token for token in processor([row])["chats"][0].ids.tolist() if token in controls]

    row = rows[0] | {"ocr": spelt, "target": spelt[:30]}
    assert control_tokens(row) == control_tokens(rows[0])
    assert spelt in processor.tokenizer.decode(processor([row])["chats"][0].ids, skip_special_tokens=True)
    labels = processor.completion_labels([spelt])[0].tolist()
    assert [token for token in labels if token in controls] == [labels[-1]] and processor.decode([labels]) == [spelt]


def test_a_long_prompt_loses_ocr_text_and_nothing_else(rows):
    _, processor = tiny_vlm(max_prompt_length=80)
    row = rows[0] | {"target": "the rain", "ocr": "love " * 500}
    text = processor.tokenizer.decode(processor([row])["chats"][0].ids)
    assert text.count("<image>") == 4 and "is the rain." in text and "OCR text: love love" in text
    assert text.endswith("<end_of_utterance>\nAssistant:")
    assert 78 <= processor.count_tokens(processor.fitted_prompt(row)) <= 80
    processor.prompt_template = "Text: {ocr}\nMock {target}."
    assert processor.fitted_prompt(row).endswith("\nMock the rain.") and len(processor.fitted_prompt(row)) < 400
    assert list(processor.unfit([row, row | {"target": "love " * 100}])) == [1]


def test_a_picture_is_one_tile_or_a_bounded_number_of_tokens(rows):
    def tokens(name, size, **options):
        policy, processor = tiny_vlm(name, **options)
        ids = processor([rows[0] | {"image": Image.new("RGB", size)}])["chats"][0].ids
        return int((ids == policy.config.image_token_id).sum())

    assert tokens("smolvlm", (900, 900)) == 4
    assert (tokens("qwen-vl", (900, 450)), tokens("qwen-vl", (900, 900), max_image_tokens=4)) == (8, 4)
    with pytest.raises(UserError, match="cannot read the image"):
        tokens("qwen-vl", (900, 2))


@pytest.mark.parametrize(
    ("name", "asked", "tokens"),
    [("smolvlm", 19, 4), ("smolvlm", 20, 20), ("smolvlm2", 64, 40), ("smolvlm", 1024, 68), ("qwen-vl", 16, 16)],
)
def test_the_resolution_is_saved_and_holds_in_plain_transformers(name, asked, tokens, rows, tmp_path):
    policy, processor = tiny_vlm(name, max_image_tokens=asked)
    processor.save_pretrained(tmp_path)
    row = rows[0] | {"image": rows[0]["image"].resize((300, 300))}
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path).apply_chat_template(
        user_turn(row["image"], processor.prompt(row)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    assert (inputs["input_ids"] == policy.config.image_token_id).sum() == tokens
    ours = policy.start(**type(processor).from_pretrained(tmp_path)([row]))[1].logits
    assert_close(ours, policy.stock(**inputs).logits[:, -1], atol=1e-4, rtol=0)
    words = [
        each_processor.image_tokens.of_description("a dog")["opening"].tolist()
        for each_processor in (processor, tiny_vlm(name)[1])
    ]
    assert words[0] == words[1]


def test_a_batch_of_descriptions_gives_a_trained_tower_gradients(rows):
    """Another process, whose batch has pictures, waits for them."""
    policy, processor = tiny_vlm(frozen=False)
    prompt = processor.assemble(rows[:1], [processor.image_tokens.of_description("a dog")])
    policy.train()(labels=processor.completion_labels(["Oh great."]), **prompt).loss.backward()
    assert all(weight.grad is not None for weight in policy.parameters())
    assert not any(weight.grad.any() for weight in policy.encoder.parameters())


def test_gemma_writes_nothing_in_fp16():
    with pytest.raises(UserError, match="overflows in fp16"):
        PromptEncoder(*tiny_vlm("gemma3"), "fp16")


def test_a_prompt_is_read_once_for_all_its_comments(rows):
    policy, processor = tiny_vlm()
    prompt, fed = processor(rows), []
    policy.start(**prompt)  # the first batch is also checked against the stock model
    policy.decoder.layers[0].register_forward_hook(lambda _, __, states: fed.append(states.shape[:2].numel()))
    drawn = sample(policy, prompt, 6, processor.sampling_rules(), range(3))
    prompts, lengths = sum(len(chat.ids) for chat in prompt["chats"]), drawn.candidates.mask.sum(-1)
    assert lengths.min() < lengths.max() and fed[0] < prompts and sum(fed[1:]) == (lengths - 1).sum()
    policy(candidates=drawn.candidates, **prompt)
    assert fed[0] < fed[-1] <= prompts + (lengths - 1).sum()


def test_another_architecture_or_a_model_with_no_chat_template_is_refused(tmp_path):
    transformers.PaliGemmaConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="is a paligemma model"):
        VLMPolicy.from_base(str(tmp_path / "other"))
    _, processor = tiny_vlm()
    processor.save_pretrained(tmp_path / "bare")
    (tmp_path / "bare/chat_template.jinja").unlink()
    with pytest.raises(UserError, match="no chat template"):
        type(processor).from_pretrained(tmp_path / "bare")


def test_our_lora_layers_give_pefts_logprobs_and_gradients(rows):
    policy, processor, stock = stock_pair("smolvlm", frozen=True)
    ours = add_lora(policy, LoraConfig(r=2, lora_alpha=6, init_lora_weights=False))
    theirs = get_peft_model(stock, ours.peft_config["default"])
    theirs.load_state_dict(ours.state_dict())
    labels = processor.completion_labels(["Oh great."])
    loss = ours(labels=labels, **processor(rows[:1])).loss
    inputs = stock_inputs(
        processor, [user_turn(rows[0]["image"], processor.prompt(rows[0]))], "right", add_generation_prompt=True
    )
    ids = torch.cat([inputs["input_ids"], labels[:, :-1]], dim=1)
    logits = theirs(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -labels.shape[1] :]
    expected = torch.nn.functional.cross_entropy(logits, labels[0])
    assert_close(loss, expected)
    trained = [[weight for weight in model.parameters() if weight.requires_grad] for model in (ours, theirs)]
    assert_close(torch.autograd.grad(loss, trained[0]), torch.autograd.grad(expected, trained[1]), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_frozen_tower_in_bf16_gives_the_stock_towers_states(name, rows):
    policy, processor, stock = stock_pair(name, frozen=True)
    for module in (*policy.modules(), *stock.modules()):
        for part, factor in (("q_proj", 20), ("qkv", 4)):  # random weights would attend to every patch alike
            if hasattr(module, part):
                getattr(module, part).weight.data *= factor
    picture = processor.preprocess_image(rows[1])
    inputs = {part: tensor for part, tensor in picture.items() if part != "opening"}
    with torch.no_grad():
        expected = torch.stack(*features_by_image(stock.model.get_image_features(**inputs, return_dict=True)))
        with torch.autocast("cpu"), mock.patch.object(kernels, "attention_by_products", wraps=by_products) as ours:
            (read,) = policy.encode_images([picture])
    assert ours.called and (read["states"] - expected).norm() < 0.03 * expected.norm()


def test_attention_by_products_is_the_fused_operators():
    query, key, value = torch.randn(3, 3, 7, 3, 8).transpose(2, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.7)
    assert_close(by_products(query, key, value, 0.7), expected)
