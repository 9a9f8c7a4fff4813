"""A policy and its rewards hold common weights once, and LoRA can keep to the top layers."""

import pytest
import torch
from peft import LoraConfig
from tiny_models import classifier, tiny_policy
from torch.testing import assert_close

from visp_trl import SarcasmGenerator, UserError, load_rewards
from visp_trl.policies.loading import export_policy
from visp_trl.policies.lora import add_lora, base_policy, save_policy, top_layers
from visp_trl.policies.probe import LIKELIHOODS, LinearProbeModel
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.scoring.ranker import save_ranker
from visp_trl.scoring.toxicity_filter import ToxicityFilter, save_filter

CPU = torch.device("cpu")


def adapted(seed, name="smolvlm", **lora):
    torch.manual_seed(seed)
    policy = VLMPolicy.from_base(f"tiny:{name}", freeze_image_encoder=True)
    processor = VLMProcessor.for_model(policy, extractors={}, max_new_tokens=4)
    return add_lora(policy, LoraConfig(r=2, init_lora_weights=False, **lora)), processor


def saved_model(folder, as_adapter, reward_seed):
    """A model of the adapter with seed 0, which ranks by a probe on that with `reward_seed`, and by its filter."""
    model, processor = adapted(0)
    save_policy(model, folder / "sft")
    processor.save_pretrained(folder / "sft")
    export_policy(folder / "sft", folder / "model", processor, as_adapter)
    model, _ = adapted(reward_seed)
    base_policy(model).config.update({"scores_comments": True, "probe": True, "plain_text": False})
    probe = LinearProbeModel(model, processor, "no", use_cache=False)
    probe.export(folder / "reward")
    probe.head = torch.randn(LIKELIHOODS + probe.policy.lm_head.in_features)
    probe.save_head(folder / "reward")
    toxicity = classifier(folder / "toxicity")
    save_ranker(load_rewards([str(folder / "reward"), f"toxicity:{toxicity}"], device=CPU), folder / "model")
    save_filter(ToxicityFilter(str(toxicity), CPU), folder / "model")
    return folder / "model"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("as_adapter", "reward_seed", "precision", "is_shared"),
    [(False, 0, "no", True), (True, 1, "no", True), (True, 1, "bf16", True), (False, 1, "no", False)],
)
def test_a_generator_holds_common_weights_once(tmp_path, posts, as_adapter, reward_seed, precision, is_shared):
    model = saved_model(tmp_path, as_adapter, reward_seed)
    generator = SarcasmGenerator.from_pretrained(model, device=CPU, precision=precision)
    probe, toxicity = (reward.function for reward in generator.ranker.rewards)
    ours, theirs = (
        {weight.data_ptr() for name, weight in policy.named_parameters() if "lora_" not in name}
        for policy in (generator.model, probe.scorer.policy)
    )
    assert ours == theirs if is_shared else ours.isdisjoint(theirs)
    assert generator.toxicity_filter.model is toxicity.model

    ranker = load_rewards([str(tmp_path / "reward"), f"toxicity:{tmp_path}/toxicity"], device=CPU, precision=precision)
    apart = SarcasmGenerator(VLMPolicy.from_pretrained(model, precision), generator.processor, ranker, precision)
    (shared,), (expected,) = (source.batch(posts[:1], k=3, seed=0) for source in (generator, apart))
    assert [candidate.text for candidate in shared] == [candidate.text for candidate in expected]
    assert_close(*([candidate.score for candidate in found] for found in (shared, expected)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["smolvlm", "llama"])
def test_no_gradient_flows_below_the_top_layers(posts, name):
    model, processor = adapted(0, name, layers_to_transform=top_layers(1))
    layers, has_gradient = base_policy(model).decoder.layers, []
    for layer in layers:
        layer.register_forward_hook(lambda _, __, states: has_gradient.append(states.requires_grad))
    model.train()(labels=processor.completion_labels(["so nice"]), **processor(posts[:1]))
    assert has_gradient == [False] * (len(layers) - 1) + [True]
    with pytest.raises(UserError, match=f"has {len(layers)} layers"):
        adapted(0, name, layers_to_transform=top_layers(len(layers) + 1))
    with pytest.raises(UserError, match="needs a --policy_model"):
        add_lora(tiny_policy()[0], LoraConfig(layers_to_transform=top_layers(1)))
