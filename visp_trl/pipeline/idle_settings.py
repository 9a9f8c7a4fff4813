"""Refuse a setting that the user gave, and that would have no effect on this run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from visp_trl.data.examples import PAIR
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.task import DEFAULT_TASK
from visp_trl.errors import UserError
from visp_trl.jobs.disk_space import steps_in
from visp_trl.models.pretrained import local_folder, saved_config
from visp_trl.pipeline.run_record import as_kept, settings_of_stage, settings_so_far
from visp_trl.policies.loading import is_text_only, load_processor
from visp_trl.scoring.specs import RunSpecs
from visp_trl.settings.ablations import Changes
from visp_trl.settings.algorithms import GAE_SETTINGS
from visp_trl.settings.loading import flat_fields, flatten, with_changes
from visp_trl.settings.schema import PARTS, STAGES, Settings, Source
from visp_trl.storage import read_json

_MODELS = ("policy_model", "text_model", "image_encoder", "vilt_tokenizer", "fusion", "freeze_image_encoder")
# Beside each, its name in PEFT's config.
_LORA = {"lora_r": "r", "lora_target_modules": "target_modules", "lora_top_layers": "layers_to_transform"} | {
    name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
}
# These ask for nothing, and so are true of any run. 0 equals False.
_NOTHING: tuple[Any, ...] = (None, False, [], "none")
_METRICS = {"sentence_model": "sent_bert", "incongruity_model": "incongruity", "toxicity_model": "toxicity"}


class Idle(NamedTuple):
    """Settings that would have no effect on a run, and why."""

    names: Iterable[str]
    why: str
    """The cause, and how to give them an effect."""
    causes: Sequence[str] = ()
    """The settings that make them idle. As a flag, one of these overrules the `names` in the user's file."""


class Table(NamedTuple):
    """What the run's data decides about which settings have an effect."""

    has_references: bool = True
    has_pairs: bool = False
    has_held_out: bool = True


def with_given_epochs(settings: Settings) -> Settings:
    """Let a user's epochs beat a preset's steps, unless the run that resumes was started with both."""
    given, so_far, changes = settings.given, settings_so_far(settings), {}
    for name in STAGES:
        stage, epochs, steps = getattr(settings, name), f"{name}_num_train_epochs", f"{name}_max_steps"
        has_begun_so = (so_far.get(epochs), so_far.get(steps)) == (stage.num_train_epochs, stage.max_steps)
        if given.get(epochs, 0) > given.get(steps, Source.STORED) and not has_begun_so:
            changes[name] = stage.model_copy(update={"max_steps": -1})
    return settings.model_copy(update=changes)


def idle_in_run(settings: Settings, table: Table) -> Iterator[Idle]:
    """Yield the settings that a run would ignore. `settings` are fitted to the task already."""
    yield from _idle_in_stages(settings, table)
    yield from idle_in_length(settings)
    yield from _idle_in_policy(settings)
    yield from _idle_in_saved_policy(settings) if settings.sft_model else ()
    if any(spec.trains_detector for spec in RunSpecs.of(settings).both):
        yield from _idle_in_detector(settings)
    else:
        names = [*_names_of("dip"), "reward_images"]
        yield Idle(names, "the run trains no detector. Add `dip` to --reward", ["reward", "ranker"])
    if not table.has_held_out:
        yield Idle(
            ["judge", "report_by"],
            "every pair trains, so there is no report. Give the table a `split` column",
            ["data"],
        )
    for name, metric in _METRICS.items():
        if metric in settings.skip_metrics and not (metric == "toxicity" and settings.withhold_toxic):
            why = f"the report skips {metric}. Give --skip_metrics without it"
            yield Idle([name], why, ["skip_metrics", "withhold_toxic"])
    if settings.decoding != "sample":
        yield Idle(["temperature", "top_k"], "the model does not sample. Pass --decoding sample", ["decoding"])
    yield from _idle_in_upload(settings)


def idle_in_length(settings: Settings, rows: int = 0, processes: int = 1) -> Iterator[Idle]:
    """Yield each patience that its stage is too short to use up. Epochs count only once the `rows` are known."""
    for name, stage in {"sft": settings.sft, "ppo": settings.ppo}.items():
        patience, steps = stage.early_stopping_patience or 0, steps_in(stage, rows, processes)
        earliest = (patience + 1) * stage.save_steps
        trains = not (stage.skipped or (name == "sft" and settings.sft_model))
        if patience and trains and 0 < steps <= earliest:
            why = f"the stage ends at step {steps}, and could stop at step {earliest} at the earliest"
            causes = [f"{name}_{cause}" for cause in ("max_steps", "num_train_epochs", "save_steps")]
            yield Idle([f"{name}_early_stopping_patience"], f"{why}. Lower --{name}_save_steps", causes)


def idle_in_detector_alone(settings: Settings) -> Iterator[Idle]:
    """Yield the settings that `visp train-dip` would ignore."""
    yield Idle(["validation_posts", "dataloader_num_workers"], "it is for SFT and RL. Use `visp train`")
    yield from _idle_in_detector(settings)
    yield from _idle_in_upload(settings)


def refuse_idle(asked: Settings, *runs: tuple[Settings, Iterable[Idle]]) -> None:
    """Refuse each setting that the user gave and that is idle in all of the `runs` that `asked` leads to.

    These pass: the settings of a stage that the user left out, a file's line that a flag makes idle, a value that
    `--sft_model` or the resumed run already has, and the lines of a run's `config.yaml`, which lists every setting.
    """
    found = [_idle_wishes(asked, settings, idle) for settings, idle in runs]
    if names := [name for name in found[0] if all(name in other for other in found)]:
        raise UserError("\n".join(f"--{name} would have no effect: {found[0][name]}, or drop it." for name in names))


def check_for_runs(settings: Settings, changes: Sequence[Changes]) -> Settings:
    """Refuse a setting that is idle in the run of each of the `changes`, and return `with_given_epochs(settings)`.

    A command that starts several runs calls this first, since those runs cannot tell what the user gave.
    """
    settings = with_given_epochs(settings)
    runs = [settings.model_copy(update=vars(with_changes(flatten(settings), **changed))) for changed in changes]
    refuse_idle(settings, *((run, idle_in_run(run, Table())) for run in runs))
    return settings


def _idle_wishes(asked: Settings, settings: Settings, idle: Iterable[Idle]) -> dict[str, str]:
    given, values, fields = asked.given, flatten(asked), flat_fields()
    # A stopped run resumes by the command that started it.
    so_far, kept = settings_so_far(settings), flatten(as_kept(settings))
    found: dict[str, str] = {}
    for names, why, causes in idle:
        weakest = max([Source.FILE, *(given.get(cause, 0) for cause in causes)])
        for name in names:
            asks_for_something = values.get(name) not in _NOTHING or fields[name].default is True
            is_new = name not in so_far or so_far[name] != kept.get(name)
            if given.get(name, 0) >= weakest and asks_for_something and is_new:
                found.setdefault(name, why)
    return found


def _names_of(stage: str) -> list[str]:
    return [name for name in flat_fields() if name.startswith(f"{stage}_") and name != "sft_model"]


def _idle_in_stages(settings: Settings, table: Table) -> Iterator[Idle]:
    in_sft = [*_names_of("sft"), "extra_text", "lora_dropout"]
    if not table.has_references:
        # A limit on the steps holds all the same.
        names = [name for name in (*in_sft, "ppo_ce_weight", "ce_reduction") if name != "sft_max_steps"]
        yield Idle(names, "the rows have no reference completions. Add a `text` column", ["data"])
    elif settings.sft_model:
        names = _unlike(in_sft, settings, settings_of_stage(settings.sft_model))
        yield Idle(names, "--sft_model skips SFT. Start from a base model or a --policy_model", ["sft_model"])
    elif settings.sft.skipped:
        yield _idle_in_skipped(settings, "sft", in_sft)
    else:
        yield from _idle_in_schedule(settings, "sft")
    if settings.ppo.skipped:
        yield _idle_in_skipped(settings, "ppo", [*_names_of("ppo"), "algorithm", "aux_loss"])
    else:
        yield from _idle_in_schedule(settings, "ppo")
        yield from _idle_in_algorithm(settings, table)


def _idle_in_skipped(settings: Settings, stage: str, names: list[str]) -> Idle:
    """Name the settings of a skipped stage. Whoever leaves a stage out by name may keep them."""
    given, zero = settings.given, "max_steps" if getattr(settings, stage).max_steps == 0 else "num_train_epochs"
    skipped_by = given.get(f"{stage}_{zero}", 0)
    why = f"the config leaves that stage out. Give it --{stage}_max_steps N or --{stage}_num_train_epochs X"
    return Idle([name for name in names if given.get(name, 0) > skipped_by], why)


def _idle_in_schedule(settings: Settings, name: str) -> Iterator[Idle]:
    stage, scheduler, metric = getattr(settings, name), f"{name}_lr_scheduler_type", f"{name}_metric_for_best_model"
    if stage.lr_scheduler_type == "constant":
        why = f"the rate is constant. Use --{scheduler} constant_with_warmup"
        yield Idle([f"{name}_warmup_steps"], why, [scheduler])
    if stage.metric_for_best_model and stage.eval_steps != stage.save_steps:
        yield Idle([f"{name}_eval_steps"], f"--{metric} validates each checkpoint. Set --{name}_save_steps", [metric])
    if getattr(stage, "early_stopping_patience", None) and not stage.metric_for_best_model:
        why = f"no figure is watched. Pass --{metric} loss, reward or reward/NAME"
        yield Idle([f"{name}_early_stopping_patience"], why, [metric])


def _idle_in_algorithm(settings: Settings, table: Table) -> Iterator[Idle]:
    def flags(names: Iterable[str]) -> list[str]:
        return [f"ppo_{name}" for name in names]

    algorithm = settings.rl_algorithm
    why = f"{settings.algorithm} does not use it. Choose another --algorithm"
    yield Idle(flags(algorithm.all_ignored), why, ["algorithm"])
    if settings.ppo.estimator != "gae" and algorithm.value_head != "always":
        why = "it belongs to the value head. Pass --ppo_estimator gae"
        yield Idle(flags(GAE_SETTINGS), why, ["algorithm", "ppo_estimator"])
    if not settings.ppo.contrastive_weight:
        why = "the contrastive term is off. Give it a --ppo_contrastive_weight"
        yield Idle(["ppo_contrastive_temperature"], why, ["algorithm", "ppo_contrastive_weight"])
    if table.has_pairs:
        why = f"{algorithm.title} learns from the table's own pairs, and samples nothing. Use a table without `chosen`"
        names = ["temperature", "top_k", "min_new_tokens", "tie_patience"]
        yield Idle(flags(names if settings.ppo.k == len(PAIR) else ["k", *names]), why, ["algorithm", "data"])


def _idle_in_policy(settings: Settings) -> Iterator[Idle]:
    if not settings.use_peft:
        yield Idle(_LORA, "the run trains no adapters. Pass --use_peft", ["use_peft"])
    if settings.written_set == "none":
        why = "the run uses no written set, which needs the default prompt. Give --written_set and that prompt"
        yield Idle(["own_comments"], why, ["written_set", "prompt_template"])
    if settings.prompt_template is not None or settings.task not in (None, DEFAULT_TASK):
        why = "the package's comments are for its own prompt. Use the default prompt"
        yield Idle(["written_set"], why, ["prompt_template", "task"])
    parts = _prompt_parts(settings)
    for part in (part for part in PARTS if part not in parts):
        why = f"the prompt has no {part}. Add it to --prompt_parts or --prompt_template"
        yield Idle([f"{part}_extractor"], why, ["prompt_parts", "prompt_template", "sft_model"])
    if settings.sft_model:
        return
    if set(parts) != set(settings.prompt_parts):
        yield Idle(["prompt_parts"], "--prompt_template names the parts. Put them there in braces", ["prompt_template"])
    if settings.policy_model:
        yield Idle(["vilt_tokenizer"], "a --policy_model has no ViLT. Train without one", ["policy_model"])
        for_images = ["max_image_tokens", "freeze_image_encoder"]
        is_asked = any(settings.given.get(name, 0) >= Source.FILE for name in for_images)
        if is_asked and is_text_only(settings.policy_model):  # which may download the model's config
            why = "this --policy_model reads text alone. Choose a vision-language model"
            yield Idle(for_images, why, ["policy_model"])
    else:
        yield Idle(["max_image_tokens"], "it is for a vision-language model. Give a --policy_model")
        yield Idle(["system_prompt"], "it is for a chat model. Give a --policy_model")
        if settings.fusion == "none":
            names = ["image_encoder", "vilt_tokenizer", "freeze_image_encoder"]
            yield Idle(names, "--fusion none has no image encoder. Choose another --fusion", ["fusion"])


def _prompt_parts(settings: Settings) -> list[str]:
    if settings.sft_model:
        return list(load_processor(settings.sft_model).extractors)
    if settings.prompt_template is None:
        return list(settings.prompt_parts)
    return [name for name in template_fields(settings.prompt_template) if name in PARTS]


def _idle_in_saved_policy(settings: Settings) -> Iterator[Idle]:
    """Yield the settings that `--sft_model` overrules. Those that say what it already is are no mistake."""
    name, processor = str(settings.sft_model), load_processor(str(settings.sft_model))
    config = saved_config(local_folder(name))
    saved = settings_of_stage(name) | {key: config[key] for key in ("fusion", "freeze_image_encoder") if key in config}
    saved |= {"prompt_parts": list(processor.extractors), "controls": processor.controls}
    why = "--sft_model keeps its own. Start from a base model"
    yield Idle(_unlike(["prompt_parts", "controls", *_MODELS], settings, saved), why, ["sft_model"])
    if not processor.reads_descriptions:
        yield Idle(["max_image_tokens"], "it is for a vision-language model. Start from one", ["sft_model"])
    elif (adapter := local_folder(name) / "adapter_config.json").exists():
        lora = read_json(adapter)
        saved = {ours: lora.get(theirs) for ours, theirs in _LORA.items()} | settings_of_stage(name)
        yield Idle(_unlike(_LORA, settings, saved), why, ["sft_model"])


def _unlike(names: Iterable[str], settings: Settings, saved: Mapping[str, Any]) -> list[str]:
    def unordered(value: object) -> object:
        return set(value) if isinstance(value, list) else value

    values = flatten(as_kept(settings))
    return [name for name in names if unordered(values.get(name)) != unordered(saved.get(name))]


def _idle_in_detector(settings: Settings) -> Iterator[Idle]:
    yield from _idle_in_schedule(settings, "dip")
    if settings.dip.model:
        towers = ["dip_text_model", "dip_image_model", "dip_freeze_image_tower"]
        names = _unlike(towers, settings, settings_of_stage(settings.dip.model))
        yield Idle(names, "--dip_model keeps its own encoders. Train a new detector", ["dip_model"])


def _idle_in_upload(settings: Settings) -> Iterator[Idle]:
    if not settings.push_to_hub:  # a file may name the repository for the runs that are pushed
        names = ["hub_model_id", "hub_private_repo", "hub_replace"]
        flags = [name for name in names if settings.given.get(name) == Source.FLAG]
        yield Idle(flags, "nothing is uploaded. Pass --push_to_hub")
