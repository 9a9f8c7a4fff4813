"""`visp train`, `visp train-dip`, `visp train-reward` and `visp train-judge`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from visp_trl.cli import flags, options
from visp_trl.cli.train_help import DRY_RUN, USAGE, HelpAll, common_help
from visp_trl.errors import UserError
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.settings.schema import HubSettings, RunSettings

_SYNTHETIC_PRESETS = ("demo", "smoke")


def train_flags(parser: ArgumentParser) -> None:
    parser.usage = USAGE
    parser.set_defaults(brief_help=common_help)
    parser.add_argument("--help_all", action=HelpAll)
    parser.add_argument("--dry_run", action="store_true", help=DRY_RUN)
    flags.add_config(parser, DEFAULT_PRESET)
    flags.add_settings(parser, flat_fields())


def train(arguments: Namespace) -> None:
    """Train a model with SFT and then RL, and report on it."""
    settings = options.run_settings(arguments)
    options.quiet_libraries()
    from visp_trl.pipeline.train import check_without_recipe, dry_run, train

    (dry_run if arguments.dry_run else train)(check_without_recipe(settings, Path(arguments.config)))


def train_dip_flags(parser: ArgumentParser) -> None:
    flags.add_config(parser, None)
    flags.add_settings(parser, flat_fields(RunSettings) | flat_fields(HubSettings))


def train_dip(arguments: Namespace) -> None:
    """Train DIP, the paper's sarcasm detector, alone."""
    settings = options.run_settings(arguments)
    if settings.reward_data is None and arguments.config not in _SYNTHETIC_PRESETS:
        raise UserError(
            "`train-dip` needs --reward_data: labelled posts, such as MMSD2.0. To try it on the synthetic set, "
            "pass --config demo."
        )
    options.quiet_libraries()
    from visp_trl.sarcasm.dip.stage import train_dip

    train_dip(settings)


def train_reward_flags(parser: ArgumentParser) -> None:
    flags.add_settings(parser, RewardTrainingSettings.model_fields)
    flags.add_table(parser)
    flags.add_extractors(parser)
    flags.add_machine(parser)


def train_reward(arguments: Namespace) -> None:
    """Train a reward model on pairs or ratings."""
    if not (vars(arguments).get("data") and vars(arguments).get("output_dir")):
        raise UserError("`visp train-reward` needs --data, the pairs or ratings, and --output_dir for the reward.")
    settings = options.given_settings(arguments, RewardTrainingSettings)
    device, precision = options.chosen_machine(arguments)
    from visp_trl.reward_training.accuracy import accuracy_summary
    from visp_trl.reward_training.job import train_reward_model

    extractors = options.chosen_extractors(arguments)
    report = train_reward_model(settings, device, precision, extractors, **options.table_options(arguments))
    folder = settings.output_dir
    print(f"{accuracy_summary(report['held_out'])}\nUse it as --reward {folder} or --ranker {folder}")


def train_judge_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="TweetEval's irony folder.")
    add("--output_dir", type=Path, required=True, metavar="DIR", help="The folder for the judge.")
    add("--model", default="FacebookAI/roberta-base", help="The encoder to fine-tune. (default: %(default)s)")
    add("--num_train_epochs", type=flags.positive_number, default=3, metavar="X", help="Epochs. (default: %(default)s)")
    add("--learning_rate", type=flags.positive_number, default=3e-5, metavar="X", help="(default: %(default)s)")
    add("--seed", type=flags.seed_number, default=42, metavar="N", help="Seeds weights and batches. (default: 42)")
    flags.add_machine(parser)


def train_judge(arguments: Namespace) -> None:
    """Train an irony classifier as an independent judge."""
    device, precision = options.chosen_machine(arguments)
    from visp_trl.sarcasm.irony_judge import train_judge

    schedule = options.given_flags(arguments, ["learning_rate", "seed"]) | {"epochs": arguments.num_train_epochs}
    folder = arguments.output_dir
    test = train_judge(arguments.data, folder, arguments.model, device=device, precision=precision, **schedule)["test"]
    print(
        f"The judge's test accuracy is {test['accuracy']:.1%} "
        f"(always the commoner label: {test['majority_accuracy']:.1%}). Use it with --judge {folder}"
    )
