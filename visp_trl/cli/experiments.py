"""`visp baselines`, `visp ablations` and `visp adversarial`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from visp_trl.cli.flags import add_config, add_settings, seed_number, whole_number
from visp_trl.cli.options import given_flags, quiet_libraries, run_settings
from visp_trl.settings.ablations import choose_cases
from visp_trl.settings.baselines import BaselineSettings, baseline_presets, load_baseline
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields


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
    print(f"{report.posts} posts ({report.split}):\n{summary(report)}\nThe report is in {settings.output_dir}.")


def ablations_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", nargs="+", default=[], metavar="PART[:CASE]", help="Of a to f, such as b or a:ocr. By default all.")
    add("--cases_file", type=Path, metavar="FILE", help="Your own parts, in place of a to f: YAML.")
    add("--seeds", nargs="+", type=seed_number, metavar="N", help="Training seeds. By default --seed.")
    add_config(parser, DEFAULT_PRESET)
    add_settings(parser, flat_fields())


def ablations(arguments: Namespace) -> None:
    """Run the ablations of the paper's Table 3."""
    vars(arguments).setdefault("output_dir", Path("runs", f"{Path(arguments.config).stem}-ablations"))
    settings, cases = run_settings(arguments), choose_cases(arguments.cases, arguments.cases_file)
    quiet_libraries()
    from visp_trl.experiments.ablations import run_ablations

    if report := run_ablations(settings, cases, arguments.seeds, [arguments.cases_file, arguments.config]):
        print(f"{report.summary()}\nIntervals are in {Path(str(settings.output_dir), 'ablations.json')}.")


def adversarial_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--start", type=Path, required=True, metavar="DIR", help="A finished run. Its settings are the defaults.")
    add("--rounds", type=whole_number, default=2, metavar="N", help="(default: 2)")
    meaning = "Comments that DIP sees in a round. (default: 1000)"
    add("--posts", type=whole_number, default=1000, metavar="N", help=meaning)
    add_settings(parser, flat_fields(), defaults=False)


def adversarial(arguments: Namespace) -> None:
    """Train a run's detector and its policy against each other, in rounds."""
    quiet_libraries()
    from visp_trl.experiments.adversarial import round_settings, run_adversarial

    settings = round_settings(arguments.start, given_flags(arguments, flat_fields()))
    run_adversarial(settings, arguments.start, arguments.rounds, arguments.posts)
