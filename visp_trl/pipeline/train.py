"""`visp train`: run every stage and report on the model, or only check the run and print its plan."""

from pathlib import Path

from visp_trl import launch
from visp_trl.data.messages import text_of
from visp_trl.data.rows import images_of
from visp_trl.jobs.disk_space import rows_per_step, steps_in
from visp_trl.migrations.formats import omits_recipe
from visp_trl.pipeline import run_folder
from visp_trl.pipeline.export import export_model
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.recipe import check_best_metric, refuse_lacking
from visp_trl.pipeline.results import report_model
from visp_trl.pipeline.rewards import RewardStage
from visp_trl.pipeline.run import Run, RunSetup, check_reward, open_run
from visp_trl.pipeline.run_record import trains_on, with_recorded_recipe
from visp_trl.pipeline.stages import ROW_REPEATS_BESIDE_EXTRA_TEXT, train_ppo, train_reward, train_sft
from visp_trl.pipeline.task import learns_from_pairs
from visp_trl.policies.image_views import describe_view
from visp_trl.scoring.reward import TrainingTime
from visp_trl.settings.recipe_options import options_of
from visp_trl.settings.schema import Settings, Stage


def train(settings: Settings) -> Path:
    """Run or resume every stage, then export and score the model, as recipes/sft_then_ppo.py does.

    Args:
        settings: The run's settings, as `load_settings` returns them.

    Returns:
        The folder of the final model, `model/` in `settings.output_dir`.
    """
    with open_run(settings, extra_rewards=[], aux_losses=[]) as run:
        _train_stages(run)
        model = export_model(run)
        report_model(run)
    return model


def check_without_recipe(settings: Settings, config: Path) -> Settings:
    """Refuse settings, read from `config`, that need a recipe's own code or flags. Returns those to train with."""
    if omits_recipe(config.name, settings.given):
        settings = with_recorded_recipe(settings, config.parent)
    options_of(settings, None)
    refuse_lacking({}, settings)
    check_reward(settings)
    return settings


def train_policy(settings: Settings) -> None:
    """Run the training stages alone, with no `model/` and no report."""
    with open_run(settings, extra_rewards=[], aux_losses=[]) as run:
        _train_stages(run)


def _train_stages(run: Run) -> None:
    train_reward(run, "before_sft")
    train_sft(run)
    train_reward(run, "after_sft")
    train_ppo(run)


def dry_run(asked: Settings, has_recipe: bool = False) -> None:
    """Make every check of a run and print its plan, without training or writing anything.

    Only one image goes through the OCR tool and the other extractors, and the Hub is not asked about an upload.
    """
    with RunSetup(asked, uploads=False) as setup:  # opening an upload would create its repository
        inputs, _ = setup.checked_inputs(extracts_all=False)
        for stage in () if has_recipe else ("sft", "ppo"):  # a recipe may bring further rewards
            check_best_metric(stage, inputs.settings.reward, inputs)
        if launch.state().is_main_process:
            setup.check(inputs)
            print(_plan(inputs, asked.hub_model_id if asked.push_to_hub else None))


def _plan(inputs: Inputs, repository: str | None) -> str:
    settings, splits, folder = inputs.settings, inputs.splits, inputs.settings.output_dir
    sizes = ", ".join(f"{len(split)} {name}" for name, split in splits.items())
    lines = {"Examples": sizes, "Policy": inputs.policy_name}
    if inputs.unextracted:
        parts = ", ".join(inputs.processor.extractors)
        lines["Extract"] = f"{parts} for {inputs.unextracted} examples, unless it is cached"
    lines |= _reward_plan(inputs.reward_stage, "before_sft")
    if settings.sft_model or settings.sft.skipped:
        lines["SFT"] = f"done, in {settings.sft_model}" if settings.sft_model else "left out"
    else:
        rows = len(splits.train) * (ROW_REPEATS_BESIDE_EXTRA_TEXT if inputs.extra_rows else 1)
        lines["SFT"] = _stage_plan(settings, "sft", settings.sft, rows + len(inputs.extra_rows))
    lines |= _reward_plan(inputs.reward_stage, "after_sft")
    if settings.ppo.skipped:
        lines[settings.rl_algorithm.title] = "left out"
    else:
        sampled = f"{settings.ppo.k} completions each, against {' + '.join(settings.reward) or 'what the recipe gives'}"
        source = "on the table's own pairs" if learns_from_pairs(splits.train, settings) else sampled
        steps = _stage_plan(settings, "ppo", settings.ppo, len(splits.train))
        lines[settings.rl_algorithm.title] = f"{steps}, {source}"
        lines["Further losses"] = " + ".join(settings.aux_loss)
    lines["Recipe"] = ", ".join(f"{name} {value}" for name, value in settings.recipe_options.items())
    lines["Ranker"] = " + ".join(spec.text for spec in inputs.ranker) or "none"
    lines["Filtered out"] = f"completions that {settings.toxicity_model} flags" if settings.withhold_toxic else ""
    scored = min(len(splits[settings.report_split]), settings.report_posts or len(splits[settings.report_split]))
    lines["Report"] = f"on {scored} {settings.report_split} examples" if scored else "none"
    lines["Folder"] = f"{folder}{', replacing any run there' if settings.overwrite_output_dir else ''}"
    lines["Upload"] = f"to {repository}; a dry run does not contact the Hub for it" if repository else ""
    plan = [f"  {name + ':':<16}{text}" for name, text in lines.items() if text]
    return "\n".join(["The plan:", *plan, "", *_first_prompt(inputs), "", "Nothing was trained."])


def _reward_plan(stage: RewardStage | None, time: TrainingTime) -> dict[str, str]:
    if not stage or stage.time != time:
        return {}
    if steps := stage.trainer_settings:
        return {stage.title: _stage_plan(stage.settings, "reward", steps, len(stage.data["train"]))}
    return {stage.title: stage.plan()}


def _stage_plan(settings: Settings, name: str, stage: Stage, rows: int) -> str:
    folder, count = settings.folder, launch.state().num_processes
    plan = f"{steps_in(stage, rows, count)} steps of {rows_per_step(stage, count)} examples"
    if run_folder.starts_again(settings):
        return plan
    if name == "ppo" and trains_on(settings):
        return f"{plan} (the finished run trains on)"
    if run_folder.is_finished(folder / name) or run_folder.is_dispensable(folder / name):
        return f"{plan} (finished already)"
    return f"{plan} (goes on from its checkpoint)" if run_folder.has_work(folder / name) else plan


def _first_prompt(inputs: Inputs) -> list[str]:
    row = next(filter(images_of, inputs.splits.train), inputs.splits.train[0])
    processor, messages = inputs.processor, inputs.processor.messages(row)
    images = images_of(row)
    lines = [f"The prompt of row {row['id']}{', with the image ' * bool(images)}{' and '.join(images)}:"]
    lines += [f"{turn['role']}: " * (len(messages) > 1) + text_of([turn]) for turn in messages]
    lines += [f"Its image is {describe_view(processor, shown)[1]}." for shown in processor.by_image([row])]
    if controls := " and ".join(processor.controls):
        lines.append(f"(In training, a label for {controls} may join it.)")
    return lines
