"""A recipe's own flags: the fields of its dataclass, which are loaded and stored beside our settings."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import yaml
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, WrapValidator, create_model
from pydantic.fields import FieldInfo

from visp_trl.errors import UserError
from visp_trl.settings.loading import RECIPE_FLAGS, as_meant, flat_fields, load_settings, validated
from visp_trl.settings.schema import STAGES, Section, Settings
from visp_trl.settings.yaml_text import parse_yaml

_RESERVED = {*STAGES, RECIPE_FLAGS, "config", "extends", "dry_run", "help", "help_all", "run", "command", "brief_help"}


class _Flags(Section):
    model_config = ConfigDict(allow_inf_nan=True)  # a limit's usual way to be off


def option_fields(options: type | None) -> dict[str, FieldInfo]:
    """The flags that a recipe's dataclass declares. As in Transformers, `metadata={"help": ...}` describes one."""
    return _as_section(options).model_fields if options else {}


def load_with_options(config: str | Path | None, options: type | None, /, **overrides: Any) -> tuple[Settings, Any]:
    """Do as `load_settings`, with the names of the dataclass `options` too. Also returns its instance, or None."""
    declared = {RECIPE_FLAGS: list(option_fields(options))} if options else {}
    settings = load_settings(config, **overrides | declared)
    if options:
        settings.recipe_options = _checked(settings, options).model_dump(mode="json")
    return settings, options_of(settings, options)


def options_of(settings: Settings, options: type | None) -> Any:
    """Make the recipe's dataclass from the values that the settings hold. Without a class there must be none."""
    if options is None:
        if settings.recipe_options:
            raise UserError(
                f"These settings are from a recipe with flags of its own ({', '.join(settings.recipe_options)}). "
                "Give them to that recipe."
            )
        return None
    values = dict(_checked(settings, options))
    try:
        return options(**values)
    except (ValueError, AssertionError) as error:  # of its `__post_init__`
        raise UserError(f"{options.__name__} refuses its flags: {error}") from None


def _checked(settings: Settings, options: type) -> Section:
    section, given = _as_section(options), settings.recipe_options
    fields = section.model_fields
    if lacking := [name for name, field in fields.items() if field.is_required() and name not in given]:
        raise UserError(f"The recipe needs --{lacking[0]}, which has no default.")
    values = {name: as_meant(value, fields[name]) if name in fields else value for name, value in given.items()}
    return validated(section, values)


def _as_typed_or_yaml(value: Any, validate: Callable[[Any], Any]) -> Any:
    """A flag arrives as text. Where its field takes none, it means what it would in a YAML file, such as `null`."""
    try:
        checked = validate(value)
    except ValidationError:
        with suppress(ValidationError, yaml.YAMLError):
            if isinstance(value, str) and value.strip():
                return validate(parse_yaml(value, "A flag"))
        raise
    if isinstance(checked, float) and math.isnan(checked):
        raise ValueError("it must be a number")
    return checked


def _as_section(options: Any) -> type[Section]:
    if not (isinstance(options, type) and dataclasses.is_dataclass(options)):
        raise UserError("`options` takes a dataclass itself, as in run_recipe(job, options=MyOptions).")
    hints, fields = get_type_hints(options, include_extras=True), dict[str, Any]()
    for field in (field for field in dataclasses.fields(options) if field.init):
        if field.name in {*flat_fields(), *_RESERVED} or field.name.startswith("_"):
            raise UserError(f"A recipe's flag cannot be called --{field.name}. Rename it in {options.__name__}.")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        meaning = field.metadata.get("help", "")
        fields[field.name] = (
            Annotated[hints[field.name], WrapValidator(_as_typed_or_yaml)],
            Field(... if default is dataclasses.MISSING else default, description=meaning),
        )
    try:
        return create_model(options.__name__, __base__=_Flags, **fields)
    except PydanticUserError:
        raise UserError(
            f"A field of {options.__name__} has a type that no flag can give. Use numbers, texts, switches, paths, "
            "choices or lists of them."
        ) from None
