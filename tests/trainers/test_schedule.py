"""A stage stops early, trains on, and validates with the decoding that its model is saved with."""

import pytest
from tiny_models import tiny_policy
from tiny_trainers import length_reward, logged, ppo_trainer, sft_trainer

from visp_trl import SarcasmGenerator, UserError
from visp_trl.policies.processor import Decoding
from visp_trl.trainers.checkpoints import checkpoints_in, drop_optimizer_state

SAVES = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "reward/script"}
BEST |= {"load_best_model_at_end": True}


def scripted(folder, posts, figures, **config):
    """An SFT trainer whose validation at step n gives `figures[n - 1]`."""

    def script(completions, **_):
        return [figures[trainer.state.global_step - 1]] * len(completions)

    extra = {"eval_dataset": posts[8:9], "reward": script}
    trainer = sft_trainer(folder, posts[:4], tiny_policy(), extra, **SAVES | BEST | config)
    return trainer


@pytest.mark.slow
def test_patience_is_counted_from_the_best_step_and_survives_a_resume(tmp_path, posts):
    figures, config = [1, 0, 3, 3, 2, 0, 9, 0, 0, 99], {"max_steps": 8, "early_stopping_patience": 2}
    for resumed in (None, str(tmp_path / "checkpoint-4"), True):
        trainer = scripted(tmp_path, posts, figures, **config)
        assert (trainer.train(resumed).global_step, trainer.state.best_global_step) == (5, 3)
    drop_optimizer_state(tmp_path)
    assert scripted(tmp_path, posts, figures, **config).train(True).global_step == 5

    longer = scripted(tmp_path, posts, figures, **config | {"max_steps": 10})
    assert (longer.train(True).global_step, longer.state.best_global_step) == (9, 7)
    assert longer.schedule.spans == [[0, 8], [5, 10]]


@pytest.mark.slow
@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_added_steps_get_a_schedule_of_their_own_and_resume_exactly(tmp_path, posts, keeps_optimizer):
    def trainer(steps):
        return ppo_trainer(tmp_path, posts[:4], length_reward, max_steps=steps, num_passes=1, ramp=1, k=2, **SAVES)

    trainer(2).train()
    if not keeps_optimizer:
        drop_optimizer_state(tmp_path)
    (longer := trainer(6)).train(True)
    assert logged(longer, "learning_rate") == pytest.approx([1e-3, 5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert logged(longer, "ppo_weight") == [0, 1, 1, 1, 1, 1]
    weights = (tmp_path / "checkpoint-6/model.safetensors").read_bytes()
    trainer(6).train(str(tmp_path / "checkpoint-4"))
    assert (checkpoints_in(tmp_path)[-1] / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("decoding", [Decoding("greedy"), Decoding("sample", 3, 0.7), Decoding("beam", 2)])
def test_validation_scores_what_the_saved_model_would_return(tmp_path, posts, decoding):
    def vowels(completions, **_):
        return [sum(map(text.count, "aeiou")) for text in completions]

    model, processor = tiny_policy(lively=True)
    processor.decoding, rows = decoding, posts[8:11]
    extra = {"eval_dataset": rows, "reward": [vowels, length_reward], "ranker": length_reward}
    metrics = sft_trainer(tmp_path, posts[:2], (model, processor), extra).evaluate()
    texts = [best.text for best, *_ in SarcasmGenerator(model, processor, length_reward, "no").batch(rows, seed=42)]
    assert metrics["eval_reward/vowels"] == pytest.approx(sum(vowels(texts)) / 3)
    assert metrics["eval_reward"] == pytest.approx(sum(vowels(texts) + length_reward(texts)) / 3)


def test_patience_needs_a_figure(tmp_path, posts):
    with pytest.raises(UserError, match="needs metric_for_best_model"):
        sft_trainer(tmp_path, posts[:2], tiny_policy(), early_stopping_patience=1)
