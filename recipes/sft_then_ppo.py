"""The main job: train a reward model, fine-tune the policy, then improve it with RL.

accelerate launch recipes/sft_then_ppo.py [--config PRESET|FILE] [--data PATH] [--help]

Copy it to make it your own. A finished stage is skipped, and a stopped one goes on from its last checkpoint.
"""

from visp_trl import Settings, run_recipe


def sft_then_ppo(settings: Settings) -> None:
    # Imported here, so that --help does not wait for torch.
    from visp_trl import export_model, open_run, report_model, train_ppo, train_reward, train_sft

    # Data: read and split the rows, and try the models, rewards and losses, before anything trains.
    # A reward of your own is a function: reward(completions, **columns) returns a score for each.
    # A loss of your own is AuxLoss("name", function, weight): function(rollout, outputs) returns a scalar.
    with open_run(settings, extra_rewards=[], aux_losses=[]) as run:
        # A reward model that needs no policy, if you named one: `dip` learns from --reward_data.
        train_reward(run, "before_sft")

        # SFT: teach the policy the reference completions, if the rows have them.
        train_sft(run)

        # A reward model that is built on the fine-tuned policy, if you named one: `reader` learns from ratings.
        train_reward(run, "after_sft")

        # The RL stage: PPO, or the --algorithm that you chose, with --reward and what you gave above.
        train_ppo(run)

        # Export: model/ gets the policy, its processor and its ranker. Then the held-out rows are scored.
        export_model(run)
        report_model(run)


if __name__ == "__main__":
    run_recipe(sft_then_ppo)
