"""What a loss may ask for is right in both families, and is not computed unasked."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import tiny_policy, tiny_vlm
from tiny_trainers import length_reward, logged, one_rollout, ppo_trainer
from torch.nn import functional as F
from torch.testing import assert_close

from visp_trl import AuxLoss, UserError
from visp_trl.policies import interface
from visp_trl.trainers.aux_losses import NEEDS

POLICIES = {
    "bart": lambda **options: tiny_policy(lively=True, max_new_tokens=4, **options),
    "t5": lambda **options: tiny_policy("t5", lively=True, max_new_tokens=4, **options),
    "vlm": lambda frozen=False: tiny_vlm(frozen=frozen, max_new_tokens=4),
}
ALONE = {"algorithm": "grpo", "weight": 0, "k": 2, "lr_scheduler_type": "constant", "min_new_tokens": 0}


def trainer_with(losses, family, folder, posts, frozen=True, **config):
    options = ALONE | {"per_device_train_batch_size": 3} | config
    return ppo_trainer(
        folder, posts[:3], length_reward, POLICIES[family](frozen=frozen), {"aux_losses": losses}, **options
    )


def asking(*needs):
    return [AuxLoss("mine", lambda rollout, outputs: outputs.logprobs.mean(), needs=needs)]


@pytest.mark.parametrize("family", POLICIES)
def test_the_logits_are_those_of_decoding_step_by_step(tmp_path, posts, family):
    trainer = trainer_with(asking(*NEEDS), family, tmp_path, posts, temperature=0.5)
    rollout, before = trainer.rescore(trainer.model, one_rollout(trainer, posts[:3]))
    ids, mask = rollout.candidates.ids, rollout.candidates.mask
    with torch.no_grad():
        stepper, step = trainer.policy.start(**rollout.prompt)
        for position in range(ids.shape[2]):
            real = mask[:, 1, position]
            assert_close(before.logits[real, 1, position], step.logits[real], atol=1e-4, rtol=1e-4)
            assert_close(before.states[real, 1, position], step.states[real], atol=1e-4, rtol=1e-4)
            step = stepper.step(ids[:, 1, position])
        trainer.policy.vocabulary_head().weight.mul_(2)
    rollout, after = trainer.rescore(trainer.model, rollout)
    assert_close(rollout.reference_logits, before.logits)
    assert not (rollout.reference_logits.requires_grad or torch.allclose(after.logits, before.logits))
    assert not after.logits[~mask].any()


@pytest.mark.parametrize("family", ["bart", "vlm"])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_image_vector_is_the_encoders_and_costs_no_second_reading(tmp_path, posts, family, frozen):
    trainer = trainer_with(asking("image_vector"), family, tmp_path, posts, frozen)
    policy, rollout, calls = trainer.policy, one_rollout(trainer, posts[:3]), []
    encoder = policy.image_encoder if family == "bart" else policy.model.vision_model
    encoder.register_forward_hook(lambda *_: calls.append(1))
    plain, readings = policy(**rollout.model_inputs), len(calls)
    outputs = trainer.rescore(policy, rollout)[1]
    assert len(calls) == 2 * readings and outputs.image_vector.requires_grad != frozen
    assert_close(outputs.logprobs, plain.logprobs)
    (alone,) = policy.encode_images([trainer.processing_class.preprocess_image(posts[1])])
    expected = alone["states"][0] if family == "bart" else alone["states"][0].mean(0)
    assert_close(outputs.image_vector[1], expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bart", "vlm"])
def test_what_no_loss_asks_for_is_not_computed(tmp_path, posts, family, monkeypatch):
    def loss(rollout, outputs):
        assert (outputs.logits, outputs.states, outputs.image_vector, rollout.reference_logits) == (None,) * 4
        return outputs.logprobs.mean()

    trainer, passes = trainer_with([AuxLoss("mine", loss)], family, tmp_path, posts, max_steps=1), []
    score = trainer.policy.score

    def watched(*groups, **prompt):
        passes.append(1)
        return [interface.Scored(*scored[:2], pytest.fail) for scored in score(*groups, **prompt)]

    monkeypatch.setattr(trainer.policy, "score", watched)
    monkeypatch.setattr(trainer.policy, "with_image_vector", pytest.fail)
    trainer.train()
    assert len(passes) == 2  # the reference's and the policy's


def unlikelihood(rollout, outputs):
    """Of the first hundred tokens of the vocabulary."""
    unwanted = outputs.logits.softmax(-1)[..., :100].sum(-1)
    return rollout.token_mean(-torch.log1p(-unwanted))


def distillation(rollout, outputs):
    """From the reference at a low temperature."""
    teacher = (rollout.reference_logits * 4).log_softmax(-1)
    divergence = F.kl_div(outputs.logits.log_softmax(-1), teacher, reduction="none", log_target=True)
    return rollout.token_mean(divergence.sum(-1))


class Alignment(torch.nn.Module):
    needs = ("states", "image_vector")

    def __init__(self):
        super().__init__()
        self.text, self.image = torch.nn.LazyLinear(8), torch.nn.LazyLinear(8)

    def forward(self, rollout, outputs):
        similarity = self.text(outputs.states[:, 0, 0]) @ self.image(outputs.image_vector).T
        matches = torch.arange(len(similarity))
        return F.cross_entropy(similarity, matches), {"accuracy": (similarity.argmax(1) == matches).float().mean()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "vlm"])
@pytest.mark.parametrize("name", ["unlikelihood", "distillation", "alignment"])
def test_a_method_can_be_written_and_lowers_its_loss(tmp_path, posts, family, name):
    loss = {
        "unlikelihood": AuxLoss(name, unlikelihood, needs=["logits"]),
        "distillation": AuxLoss(name, distillation, needs=["logits", "reference_logits"]),
        "alignment": AuxLoss(name, Alignment(), learning_rate=3e-3),
    }[name]
    trainer = trainer_with([loss], family, tmp_path, posts, max_steps=4, num_passes=4)
    trainer.train()
    values = logged(trainer, f"loss/{name}")
    assert values[-1] < values[0]
    if name == "alignment":
        assert len(logged(trainer, "alignment/accuracy")) == 4
        assert {group["lr"] for group in trainer.loss_weights.optimizer.param_groups} == {3e-3}
        trainer.save_model()
        assert_close(load_file(tmp_path / "losses/alignment.safetensors"), dict(loss.module.state_dict()))


def test_a_faulty_request_is_refused(tmp_path, posts):
    with pytest.raises(UserError, match="Did you mean logits"):
        asking("logit")
    with pytest.raises(UserError, match="is for a module"):
        AuxLoss("mine", unlikelihood, learning_rate=1e-3)
    blind = ppo_trainer(
        tmp_path, posts, length_reward, tiny_policy(fusion="none"), {"aux_losses": asking("image_vector")}
    )
    rollout = one_rollout(blind, posts[:2])
    with pytest.raises(UserError, match="the policy sees no image"):
        blind.rescore(blind.model, rollout)
    with pytest.raises(UserError, match="its `needs` do not name: logits"):
        AuxLoss("mine", unlikelihood)(rollout, blind.model(**rollout.model_inputs))
