"""`visp baselines`, `visp ablations` and `visp adversarial`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from visp_trl.cli.flags import add_config, add_settings, seed_number, whole_number
from visp_trl.cli.options import given_flags, quiet_libraries, run_settings
from visp_trl.errors import UserError
from visp_trl.settings.ablations import Changes, choose_cases
from visp_trl.settings.baselines import BaselineSettings, baseline_presets, load_baseline
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields, flatten, with_changes
from visp_trl.settings.schema import Settings, Source


def baselines_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="PRESET", help=f"{', '.join(baseline_presets())}.")
    add_settings(parser, BaselineSettings.model_fields)


def baselines(arguments: Namespace) -> None:
    settings = load_baseline(arguments.config, **given_flags(arguments, BaselineSettings))
    quiet_libraries()
    from visp_trl.experiments.baselines import run_baseline
    from visp_trl.reports.summary import summary

    report = run_baseline(settings)
    print(f"{report.posts} posts ({report.split}):\n{summary(report)}\nThe report is in {settings.output_dir}.")


def ablations_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cases", nargs="+", default=[], metavar="PART[:CASE]", help="Of a to f, such as b or a:ocr. By default all."
    )
    parser.add_argument("--cases_file", type=Path, metavar="FILE", help="Your own parts, in place of a to f: YAML.")
    parser.add_argument("--seeds", nargs="+", type=seed_number, metavar="N", help="Training seeds. By default --seed.")
    add_config(parser, DEFAULT_PRESET)
    add_settings(parser, flat_fields())


def ablations(arguments: Namespace) -> None:
    vars(arguments).setdefault("output_dir", Path("runs", f"{Path(arguments.config).stem}-ablations"))
    settings, cases = run_settings(arguments), choose_cases(arguments.cases, arguments.cases_file)
    quiet_libraries()
    from visp_trl.experiments.ablations import run_ablations
    from visp_trl.experiments.study import check_study_outputs

    settings = _in_force(settings, [changes for part in cases.values() for changes in part.values()])
    check_study_outputs(Path(str(settings.output_dir)), [arguments.cases_file, arguments.config])
    if report := run_ablations(settings, cases, list(dict.fromkeys(arguments.seeds or [settings.seed]))):
        print(f"{report.summary()}\nIntervals are in {Path(str(settings.output_dir), 'ablations.json')}.")


def adversarial_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--start", type=Path, required=True, metavar="DIR", help="A finished run. Its settings are the defaults.")
    add("--rounds", type=whole_number, default=2, metavar="N", help="(default: 2)")
    add(
        "--posts",
        type=whole_number,
        default=1000,
        metavar="N",
        help="Comments that DIP sees in a round. (default: 1000)",
    )
    add_settings(parser, flat_fields(), defaults=False)


def adversarial(arguments: Namespace) -> None:
    start = arguments.start
    if not (start / "run.json").is_file():
        raise UserError(f"--start {start} is not a run's folder.")
    arguments.config = start / "config.yaml"
    # A round is too short for the first training's warm-up, and must not be uploaded over its model unasked.
    defaults = {"output_dir": f"{start.resolve()}-adversarial", "dip_warmup_steps": 0.1, "push_to_hub": False}
    settings = run_settings(Namespace(**defaults | vars(arguments)))
    settings.given.update(dict.fromkeys(defaults.keys() - vars(arguments).keys(), Source.STORED))  # not the user's
    quiet_libraries()
    from visp_trl.experiments.adversarial import run_adversarial

    starts_from = {"sft_model": start / "ppo", "dip_model": start / "reward"}
    settings = _in_force(settings, [starts_from] if all(map(Path.is_dir, starts_from.values())) else [{}])
    run_adversarial(settings, start, arguments.rounds, arguments.posts)


def _in_force(settings: Settings, changes: Sequence[Changes]) -> Settings:
    """For a command that makes a run of each of the `changes`. Those runs cannot tell what the user gave."""
    from visp_trl.pipeline.idle_settings import Table, idle_in_run, refuse_idle, with_given_epochs

    settings = with_given_epochs(settings)
    runs = [settings.model_copy(update=vars(with_changes(flatten(settings), **changed))) for changed in changes]
    refuse_idle(settings, *((run, idle_in_run(run, Table())) for run in runs))
    return settings
