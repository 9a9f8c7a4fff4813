"""An encoder-decoder gives its own logits through the policy, or is refused by name."""

import pytest
import torch
import transformers as T
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close

from visp_trl import UserError, VispModel, VispProcessor
from visp_trl.generation.sampler import sample
from visp_trl.models.pretrained import locate
from visp_trl.policies.visp.text_models import decoder_prefix

IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
BART = {"d_model": 16, "max_position_embeddings": 300, "scale_embedding": True, "init_std": 0.2}
BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
KINDS = dict.fromkeys(
    ["bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot", "blenderbot-small", "mvp", "plbart"], BART
)
KINDS |= dict.fromkeys(["t5", "mt5", "umt5", "longt5"], T5)
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def tiny_tokenizer():
    return T.AutoTokenizer.from_pretrained(locate("tiny:bart"))


def tiny_text_model(kind):
    config = T.AutoConfig.for_model(kind, vocab_size=len(tiny_tokenizer()), **KINDS[kind], **IDS)
    return T.AutoModelForSeq2SeqLM.from_config(config).eval()


def check_against(original, name, posts):
    policy = VispModel.from_parts(name, "tiny:vit", fusion="none")
    processor = VispProcessor.for_model(policy, max_new_tokens=6)
    rows = [posts[0] | {"ocr": ""}, posts[1]]
    labels = processor.completion_labels([row["text"] for row in rows])[:, :6]
    ours, prefix = policy(labels=labels, **processor(rows)).label_logprobs, policy.config.decoder_prefix
    for row, row_logprobs, comment in zip(rows, ours, labels, strict=True):
        logits = original(**processor([row]), decoder_input_ids=torch.tensor([[*prefix, *comment[:-1]]])).logits
        assert_close(row_logprobs, logits[0, len(prefix) - 1 :].log_softmax(-1)[range(6), comment], atol=1e-4, rtol=0)
    drawn = sample(policy, processor(rows), 2, processor.sampling_rules(), [0, 1])
    assert_close(policy(candidates=drawn.candidates, **processor(rows)).logprobs, drawn.logprobs, atol=1e-4, rtol=0)
    return processor


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_its_own_logits_alone_or_in_a_batch(kind, posts, tmp_path):
    original = tiny_text_model(kind)
    check_against(original, saved(tmp_path, original, tiny_tokenizer()), posts)


def test_a_tokenizer_that_ends_with_sep(posts, tmp_path):
    known = sorted(word for word in tiny_tokenizer().get_vocab() if word[0] != "<")
    tokenizer = T.BertTokenizer(
        vocab={word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *known])}
    )
    pair = T.EncoderDecoderConfig.from_encoder_decoder_configs(
        *(T.BertConfig(vocab_size=len(tokenizer), **BERT) for _ in range(2))
    )
    pair.decoder_start_token_id, pair.eos_token_id, pair.pad_token_id = 2, 3, 0
    original = T.EncoderDecoderModel(pair).eval()
    try:
        assert check_against(original, saved(tmp_path / "pair", original, tokenizer), posts).end_token_ids() == [3]
    except UserError as error:
        assert "(encoder-decoder) cannot be the text model" in str(error)
    config = T.BartConfig(vocab_size=len(tokenizer), pad_token_id=0, decoder_start_token_id=3, **BART)
    original = T.BartForConditionalGeneration(config).eval()
    assert check_against(original, saved(tmp_path / "bart", original, tokenizer), posts).end_token_ids() == [3]


def test_what_would_go_wrong_is_refused_by_name(tmp_path, monkeypatch):
    tokenizer = tiny_tokenizer()
    name = saved(tmp_path / "marian", tiny_text_model("marian"), tokenizer)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"marian\) cannot be .* logits differ"):
        patch.setattr(
            "visp_trl.policies.visp.seq2seq.Seq2Seq.embed", lambda self, ids: self.model.model.shared(ids) / 4
        )
        VispModel.from_parts(name, "tiny:vit")
    tokenizer.add_tokens(["sarcastic comment"])
    with pytest.raises(UserError, match="resize_token_embeddings"):
        VispModel.from_parts(saved(tmp_path / "grown", tiny_text_model("bart"), tokenizer), "tiny:vit")


@pytest.mark.parametrize(
    ("template", "start", "prefix"),
    [("$A </s> <s>", None, [0]), ("$A </s> <s>", 2, [0]), ("<s> $A </s>", None, [2, 0]), ("$A </s> <s>", 7, [7])],
)
def test_mbart_starts_from_its_language_code(template, start, prefix):
    """`<s>` stands for the code, which closes a text for mBART-cc25 and opens it for mBART-50."""
    tokenizer, model = tiny_tokenizer(), tiny_text_model("mbart")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = start
    assert decoder_prefix(model, tokenizer) == prefix


def test_a_sentencepiece_vocabulary_finds_no_end_token_in_text():
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in "▁<>/sa")]
    processor = VispProcessor(T.T5Tokenizer(vocab=pieces, extra_ids=0, split_special_tokens=True), len(pieces))
    assert processor.completion_labels(["a </s> a"])[0].tolist().count(1) == 1
    assert processor.encode_prompts([{"target": "a </s> a"}])["input_ids"][0].tolist().count(1) == 1
