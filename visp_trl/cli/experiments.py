"""`visp baselines`, `visp ablations` and `visp adversarial`."""

import shlex
from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from visp_trl.cli.flags import add_config, add_metrics, add_settings, seed_number, whole_number
from visp_trl.cli.options import given_flags, quiet_libraries
from visp_trl.jobs.recipes import options_class_of
from visp_trl.settings.ablations import choose_cases
from visp_trl.settings.baselines import BaselineSettings, baseline_presets, load_baseline
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields
from visp_trl.settings.recipe_options import load_with_options, option_fields


def baselines_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="PRESET", help=f"{', '.join(baseline_presets())}.")
    add_settings(parser, BaselineSettings.model_fields)


def baselines(arguments: Namespace) -> None:
    """Run a baseline of the paper's Table 2."""
    settings = load_baseline(arguments.config, **given_flags(arguments, BaselineSettings.model_fields))
    quiet_libraries()
    from visp_trl.experiments.baselines import run_baseline
    from visp_trl.reports.summary import summary

    report = run_baseline(settings)
    print(f"{report.posts} examples ({report.split}):\n{summary(report)}\nThe report is in {settings.output_dir}.")


class _Recipe(Action):
    """Adds the recipe's own flags to the command's."""

    has_added_flags = False

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: object = None) -> None:
        namespace.recipe, namespace.recipe_class = values, options_class_of(values)
        if not self.has_added_flags:
            add_settings(parser, option_fields(namespace.recipe_class))
            self.has_added_flags = True


def ablations_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "A recipe that trains each run, in place of `visp train`. The command and its cases take its flags too."
    add("--recipe", type=Path, action=_Recipe, metavar="FILE", help=meaning)
    add("--cases_file", type=Path, metavar="FILE", help="Your own cases, in YAML. By default the paper's parts a to f.")
    add("--cases", nargs="+", default=[], metavar="PART[:CASE]", help="Only these, such as b or a:ocr.")
    meaning = "Training seeds. A difference needs at least two to be called real. By default --seed."
    add("--seeds", nargs="+", type=seed_number, default=[], metavar="N", help=meaning)
    add_metrics(parser)
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--dry_run", action="store_true", help="Check the cases, list the runs and what they share, and stop.")
    meaning = "Train nothing, and write this finished case's model, of the first of --seeds, for `visp push`."
    instead("--export", metavar="PART:CASE", help=meaning)
    add_config(parser, DEFAULT_PRESET)
    add_settings(parser, flat_fields())


def ablations(arguments: Namespace) -> None:
    """Compare methods over seeds: your own, or those of the paper's Table 3."""
    vars(arguments).setdefault("output_dir", Path("runs", f"{Path(arguments.config).stem}-ablations"))
    options = getattr(arguments, "recipe_class", None)
    given = given_flags(arguments, flat_fields() | option_fields(options))
    settings, _ = load_with_options(arguments.config, options, **given)
    cases = choose_cases(arguments.cases, arguments.cases_file, options, settings.recipe_options)
    quiet_libraries()
    from visp_trl.experiments.ablations import Ablations
    from visp_trl.experiments.page import summary

    study = Ablations(settings, cases, arguments.seeds, arguments.recipe, [arguments.cases_file, arguments.config])
    if arguments.dry_run:
        print(study.describe(arguments.metrics))
    elif arguments.export:
        model = study.export(arguments.export)
        print(
            f"Model:  {model}\nNext:   read its README.md, then {shlex.join(['visp', 'push', str(model)])} OWNER/NAME"
        )
    elif comparison := study.run(arguments.metrics):
        print(summary(comparison, settings.folder))


def adversarial_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--start", type=Path, required=True, metavar="DIR", help="A finished run. Its settings are the defaults.")
    add("--rounds", type=whole_number, default=2, metavar="N", help="Rounds of training. (default: 2)")
    meaning = "Comments that DIP sees in a round. (default: 1000)"
    add("--posts", type=whole_number, default=1000, metavar="N", help=meaning)
    add_settings(parser, flat_fields(), defaults=False)


def adversarial(arguments: Namespace) -> None:
    """Train a run's sarcasm detector and its policy against each other, in rounds."""
    quiet_libraries()
    from visp_trl.experiments.adversarial import round_settings, run_adversarial

    settings = round_settings(arguments.start, given_flags(arguments, flat_fields()))
    run_adversarial(settings, arguments.start, arguments.rounds, arguments.posts)
