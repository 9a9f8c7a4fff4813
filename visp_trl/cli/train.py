"""`visp train`, `visp train-dip`, `visp train-reward` and `visp train-judge`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from visp_trl.cli.flags import (
    add_config,
    add_extractors,
    add_machine,
    add_settings,
    add_table,
    positive_number,
    seed_number,
)
from visp_trl.cli.options import (
    chosen_extractors,
    chosen_machine,
    given_flags,
    quiet_libraries,
    run_settings,
    table_options,
)
from visp_trl.cli.train_help import DRY_RUN, USAGE, HelpAll, common_help
from visp_trl.errors import UserError
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields, validated
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.settings.schema import HubSettings, RunSettings

_SYNTHETIC_PRESETS = ("demo", "smoke")


def train_flags(parser: ArgumentParser) -> None:
    parser.usage = USAGE
    parser.set_defaults(brief_help=common_help)
    parser.add_argument("--help_all", action=HelpAll)
    parser.add_argument("--dry_run", action="store_true", help=DRY_RUN)
    add_config(parser, DEFAULT_PRESET)
    add_settings(parser, flat_fields())


def train(arguments: Namespace) -> None:
    settings = run_settings(arguments)
    quiet_libraries()
    from visp_trl.pipeline.train import check_without_recipe, dry_run, train

    (dry_run if arguments.dry_run else train)(check_without_recipe(settings, Path(arguments.config)))


def train_dip_flags(parser: ArgumentParser) -> None:
    add_config(parser, None)
    add_settings(parser, flat_fields(RunSettings) | flat_fields(HubSettings))


def train_dip(arguments: Namespace) -> None:
    settings = run_settings(arguments)
    if settings.reward_data is None and arguments.config not in _SYNTHETIC_PRESETS:
        raise UserError(
            "`train-dip` needs --reward_data: labelled posts, such as MMSD2.0. To try it on the synthetic set, "
            "pass --config demo."
        )
    quiet_libraries()
    from visp_trl.sarcasm.dip.stage import train_dip

    train_dip(settings)


def train_reward_flags(parser: ArgumentParser) -> None:
    add_settings(parser, RewardTrainingSettings.model_fields)
    add_table(parser)
    add_extractors(parser)
    add_machine(parser)


def train_reward(arguments: Namespace) -> None:
    given = given_flags(arguments, RewardTrainingSettings)
    if not (given.get("data") and given.get("output_dir")):
        raise UserError("`visp train-reward` needs --data, the pairs or ratings, and --output_dir for the reward.")
    settings = validated(RewardTrainingSettings, given)
    quiet_libraries()
    from visp_trl.reward_training.accuracy import accuracy_summary
    from visp_trl.reward_training.job import train_reward_model

    report = train_reward_model(
        settings, *chosen_machine(arguments), chosen_extractors(arguments), **table_options(arguments)
    )
    folder = settings.output_dir
    print(f"{accuracy_summary(report['held_out'])}\nUse it as --reward {folder} or --ranker {folder}")


def train_judge_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="TweetEval's irony folder.")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="(default: %(default)s)")
    parser.add_argument(
        "--num_train_epochs", type=positive_number, default=3, metavar="X", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--learning_rate", type=positive_number, default=3e-5, metavar="X", help="(default: %(default)s)"
    )
    parser.add_argument("--seed", type=seed_number, default=42, metavar="N")
    add_machine(parser)


def train_judge(arguments: Namespace) -> None:
    quiet_libraries()
    from visp_trl.sarcasm.irony_judge import train_judge

    device, precision = chosen_machine(arguments)
    options = {"epochs": arguments.num_train_epochs, "learning_rate": arguments.learning_rate, "seed": arguments.seed}
    test = train_judge(
        arguments.data, arguments.output_dir, arguments.model, device=device, precision=precision, **options
    )["test"]
    print(
        f"The judge's test accuracy is {test['accuracy']:.1%} "
        f"(always the commoner label: {test['majority_accuracy']:.1%}). Use it with --judge {arguments.output_dir}"
    )
