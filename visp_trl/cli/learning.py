"""`visp train-reward`."""

from argparse import ArgumentParser, Namespace

from visp_trl.cli.flags import add_extractors, add_machine, add_settings, add_table
from visp_trl.cli.options import chosen_extractors, chosen_machine, given_flags, quiet_libraries, table_options
from visp_trl.errors import UserError
from visp_trl.settings.learning import LearningSettings
from visp_trl.settings.loading import validated


def train_reward_flags(parser: ArgumentParser) -> None:
    add_settings(parser, LearningSettings.model_fields)
    add_table(parser)
    add_extractors(parser)
    add_machine(parser)


def train_reward(arguments: Namespace) -> None:
    given = given_flags(arguments, LearningSettings)
    if not (given.get("data") and given.get("output_dir")):
        raise UserError("`visp train-reward` needs --data, the pairs or ratings, and --output_dir for the reward.")
    settings = validated(LearningSettings, given)
    quiet_libraries()
    from visp_trl.reward_training.accuracy import accuracy_summary
    from visp_trl.reward_training.job import learn_reward

    report = learn_reward(
        settings, *chosen_machine(arguments), chosen_extractors(arguments), **table_options(arguments)
    )
    folder = settings.output_dir
    print(f"{accuracy_summary(report['held_out'])}\nUse it as --reward {folder} or --ranker {folder}")
