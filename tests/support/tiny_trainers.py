"""Trainers that take a few quiet steps on a tiny policy."""

from tiny_models import tiny_policy

from visp_trl import PPOConfig, PPOTrainer, SFTConfig, SFTTrainer

QUIET = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}


def ppo_trainer(folder, rows, reward, policy=None, extra=None, **config):
    model, processor = policy or tiny_policy(lively=True)
    defaults = {"per_device_train_batch_size": 4, "max_steps": 2, "k": 3, "learning_rate": 1e-3, "ramp": 0}
    args = PPOConfig(output_dir=str(folder), **QUIET | defaults | config)
    return PPOTrainer(model, args, reward=reward, processing_class=processor, train_dataset=rows, **extra or {})


def one_rollout(trainer, rows):
    return trainer.collect_rollouts([trainer.data_collator(rows)])[0]


def sft_trainer(folder, rows, policy, extra=None, **config):
    args = SFTConfig(output_dir=str(folder), **QUIET | {"learning_rate": 3e-3} | config)
    return SFTTrainer(policy[0], args, processing_class=policy[1], train_dataset=rows, **extra or {})


def length_reward(completions, **_):
    return [len(text) / 50 for text in completions]


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]
