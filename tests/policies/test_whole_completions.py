"""References and pairs are learnt and scored whole, or refused by row."""

import pytest
import torch
from tiny_models import tiny_policy, tiny_vlm

from visp_trl import UserError
from visp_trl.policies.reward_model import VLMRewardModel

OPENING = "what a fine day it is for a picnic and it looks "


@pytest.mark.parametrize("build", [tiny_policy, tiny_vlm])
def test_a_reference_keeps_its_end_whatever_the_model_may_write(build, posts):
    policy, processor = build(max_new_tokens=4)
    labels = processor.completion_labels([OPENING + "lovely"])
    assert labels[0].tolist() == [
        *processor.tokenize_completions([OPENING + "lovely"])[0],
        processor.end_token_ids()[0],
    ]
    assert (policy(labels=labels, **processor(posts[:1])).label_logprobs < 0).sum() == labels.numel() > 4


@pytest.mark.parametrize("build", [tiny_policy, tiny_vlm])
def test_the_longest_comment_that_fits_is_read_and_a_longer_one_is_refused_by_row(build, posts):
    policy, processor = build()
    post = posts[0] | {"ocr": ""}
    room = processor.completion_room(post)
    rows = [post | {"id": "fits", "text": " ".join("a" * (room - 1))}, post | {"id": "long", "others": ["a " * 600]}]
    processor.check_completions(rows)
    labels = processor.completion_labels([rows[0]["text"]])
    assert labels.shape[1] == room > 256 and policy(labels=labels, **processor(rows[:1])).loss.isfinite()
    with pytest.raises(
        UserError, match=rf"model:\n  row long: `others` has 60\d tokens, and there is room for {room}\n"
    ):
        processor.check_completions(rows, ("text", "others"))


def test_a_scorer_tells_comments_apart_by_their_last_word(posts, tmp_path):
    scorer = VLMRewardModel.from_base("tiny:smolvlm", "no", lora_r=2, plain_text=False, extractors={}, max_new_tokens=4)
    torch.nn.init.normal_(scorer.policy.value_head.weight)
    scorer.export(tmp_path)
    scorer = VLMRewardModel.from_pretrained(tmp_path, torch.device("cpu"), "no")
    lovely, awful = scorer([posts[0] | {"text": OPENING + word} for word in ("lovely", "awful")]).tolist()
    assert abs(lovely - awful) > 1e-3
    with pytest.raises(UserError, match="row long: `text` has"):
        scorer([posts[0] | {"id": "long", "text": "a " * 600}])
