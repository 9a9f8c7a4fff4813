"""Load settings from presets, YAML files and flags, which share one flat set of names. A flag beats the file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from visp_trl.errors import UserError, did_you_mean
from visp_trl.migrations.formats import updated_config
from visp_trl.settings.algorithms import DEFAULT_ALGORITHM, defaults_of
from visp_trl.settings.nesting import TOO_DEEP, is_too_deep
from visp_trl.settings.reward_options import read_options
from visp_trl.settings.schema import STAGES, Settings, Source, Stage
from visp_trl.settings.trl_names import our_name_for
from visp_trl.settings.yaml_text import dump_yaml, parse_yaml
from visp_trl.storage import FORMAT_VERSION, STAMP, check_format

PRESET_FOLDER = Path(__file__).parent.parent / "presets"
DEFAULT_PRESET = "demo"
RECIPE_FLAGS = "recipe_flags"
"""Among flat settings, this key lists those that are a recipe's own."""
_REPLACED_BY_POLICY_MODEL = ("text_model", "image_encoder", "fusion")

Model = TypeVar("Model", bound=BaseModel)


def presets() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.yaml"))


def flat_fields(model: type[BaseModel] = Settings) -> dict[str, FieldInfo]:
    """Every setting by its flag's name, in which a stage's have its prefix."""
    fields = {name: field for name, field in model.model_fields.items() if name not in (*STAGES, "recipe_options")}
    for stage in STAGES:
        if stage in model.model_fields:
            inner = type(model.model_fields[stage].default).model_fields
            fields |= {f"{stage}_{name}": field for name, field in inner.items()}
    return fields


def flatten(settings: Settings) -> dict[str, Any]:
    """The settings' values by their flags' names."""
    values = settings.model_dump(exclude=set(_REPLACED_BY_POLICY_MODEL if settings.policy_model else ()))
    for stage in STAGES:
        values |= {f"{stage}_{name}": value for name, value in values.pop(stage).items()}
    options = values.pop("recipe_options")
    return values | options | ({RECIPE_FLAGS: list(options)} if options else {})


def to_yaml(settings: Settings) -> str:
    return dump_yaml({**STAMP, **flatten(settings)})


def load_settings(config: str | Path | None = DEFAULT_PRESET, **overrides: Any) -> Settings:
    """Load a run's settings, as `visp train` does.

    Args:
        config: A preset's name, a YAML file, or None for the plain defaults.
        **overrides: Values that beat the config's, under the flags' names, such as `ppo_k=3`. `data` may also be
            a `Dataset` or a `DatasetDict`, and `reward` may hold functions in TRL's convention beside its SPECs.

    Returns:
        The validated settings.

    Raises:
        UserError: If a name is unknown or a value is wrong.
    """
    preset, from_file = ({}, {}) if config is None else _read_config(config)
    values = _layered(preset, _changed(from_file, overrides))
    if values.get("output_dir") is None:
        values["output_dir"] = str(Path("runs", Path(config or "default").stem))
    fields, of_recipe = flat_fields(), values.pop(RECIPE_FLAGS, [])
    if not (isinstance(of_recipe, list) and all(isinstance(name, str) for name in of_recipe)):
        raise UserError(f"`{RECIPE_FLAGS}` must list the names of a recipe's own flags.")
    known = [*fields, *of_recipe]
    if unknown := [name for name in values if name not in known]:
        hints = {name: our_name_for(name, known).replace("--", "") or did_you_mean(name, known) for name in unknown}
        raise UserError("\n".join(f"There is no setting `{name}`.{hint}" for name, hint in hints.items()))
    nested: dict[str, Any] = {stage: {} for stage in STAGES}
    nested["recipe_options"] = {name: values.pop(name) for name in of_recipe if name in values}
    for name, value in values.items():
        value = as_meant(value, fields[name])
        stage, _, inner = name.partition("_")
        if stage in STAGES and name not in Settings.model_fields:
            nested[stage][inner] = value
        else:
            nested[name] = value
    settings = validated(Settings, nested)
    if "reward" not in from_file | overrides:  # a preset's rewards give way to the task, as the default does
        settings.model_fields_set.discard("reward")
    settings._given = _sources(from_file, Source.FILE) | _sources(overrides, Source.FLAG)
    return settings


def with_changes(values: Mapping[str, Any], **changes: Any) -> Settings:
    """Settings from what `flatten` gave, and changes to it."""
    return load_settings(None, **_changed(_for_policy(values, changes.get("policy_model")), changes))


def algorithm_defaults(algorithm: Any) -> dict[str, Any]:
    return {f"ppo_{name}": value for name, value in defaults_of(algorithm).items()}


def validated(model: type[Model], values: Mapping[str, Any], prefix: str = "--") -> Model:
    """Build `model` from `values`, or raise a `UserError` that names each wrong one behind `prefix`."""
    if "reward_options" in values:
        values = {**values, "reward_options": read_options(values["reward_options"])}
    try:
        return model(**values)
    except ValidationError as error:
        problems = []
        for found in error.errors():
            name = "_".join(part for part in found["loc"] if isinstance(part, str))
            problems.append(f"{prefix}{name} is {found['input']!r}. {found['msg']}.")
        raise UserError("\n".join(problems)) from None


def column_map(pairs: Iterable[str]) -> dict[str, str]:
    """Parse the OURS=YOURS pairs of `--columns`."""
    columns: dict[str, str] = {}
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        if not theirs.strip():
            raise UserError(f"--columns takes OURS=YOURS, such as text=Comment, not {pair!r}.")
        if columns.setdefault(name := ours.strip().lower(), theirs) != theirs:
            raise UserError(f"--columns maps `{name}` twice, to {columns[name]!r} and to {theirs!r}. Keep one.")
    return columns


def read_yaml(path: Path) -> Any:
    """Read a file of settings. One that takes text gets it as typed, so that `output_dir: 1.10` is not 1.1."""
    texts = [name for name, field in flat_fields().items() if str in (field.annotation, *get_args(field.annotation))]
    try:
        values = parse_yaml(path.read_bytes(), path, set(texts) - {"reward_options"})
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if is_too_deep(values):  # through aliases
        raise UserError(f"{path} {TOO_DEEP}. Flatten it.")
    return values


def _sources(values: Mapping[str, Any], source: Source) -> dict[str, Source]:
    """Where each value came from. A run's stored settings spell out every name, asked for or not."""
    is_stored = all(f"{stage}_{name}" in values for stage in STAGES for name in Stage.model_fields)
    return dict.fromkeys(values, Source.STORED if is_stored else source)


def as_meant(value: Any, field: FieldInfo) -> Any:
    """Fit a value from YAML or Python to its setting: a path becomes text, and a lone text a list."""
    if isinstance(value, Path):
        value = str(value)
    if get_origin(field.annotation) is list:
        return [] if value is None else [value] if isinstance(value, str) else value
    # YAML reads the `no` of `mixed_precision: no` as false.
    return "no" if value is False and "'no'" in str(field.annotation) else value


def _changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes. Stored settings spell out their algorithm's defaults, so another algorithm resets those."""
    before = values.get("algorithm", DEFAULT_ALGORITHM)
    algorithm = changes.get("algorithm", before)
    plain = {name: flat_fields()[name].default for name in algorithm_defaults(before) | algorithm_defaults(algorithm)}
    if algorithm == before or not values.keys() >= plain.keys():
        return {**values, **changes}
    return {**values, **plain, **algorithm_defaults(algorithm), **changes}


def _layered(preset: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Put the user's values over a preset's. An algorithm's defaults beat a preset that was written for another."""
    policy_model = (preset | asked).get("policy_model")
    if policy_model and (given := [name for name in _REPLACED_BY_POLICY_MODEL if name in asked]):
        raise UserError(f"--{given[0]} has no meaning with --policy_model {policy_model}. Drop one of them.")
    written_for = preset.get("algorithm", DEFAULT_ALGORITHM)
    algorithm, preset = asked.get("algorithm", written_for), _for_policy(preset, policy_model)
    defaults = algorithm_defaults(algorithm)
    return (defaults | preset if algorithm == written_for else preset | defaults) | asked


def _for_policy(values: Mapping[str, Any], policy_model: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not (policy_model and name in _REPLACED_BY_POLICY_MODEL)}


def _read_config(config: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of a preset, and those of the user's own file."""
    path = PRESET_FOLDER / f"{config}.yaml" if str(config) in presets() else Path(config)
    if not path.is_file():
        raise UserError(
            f"`{config}` is neither a file nor a preset ({', '.join(presets())}).{did_you_mean(str(config), presets())}"
        )
    values = read_yaml(path) or {}
    if not isinstance(values, dict) or not isinstance(version := values.pop("format_version", FORMAT_VERSION), int):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    check_format(version, path)
    values.pop("visp_trl_version", None)
    values = updated_config(values, version)
    base = values.pop("extends", None)
    if base is not None and base not in presets():
        raise UserError(
            f"{path} extends `{base}`, which is no preset ({', '.join(presets())}).{did_you_mean(str(base), presets())}"
        )
    preset = _read_config(base)[0] if base else {}
    return (preset | values, {}) if str(config) in presets() else (preset, values)
