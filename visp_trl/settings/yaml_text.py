"""YAML in which a value means the same at every depth, and nothing that was typed is lost.

PyYAML alone lets the last of two equal keys win, takes 1e-4 for text, and makes 321 of 00501 and 90 of 1:30.
"""

import re
from collections.abc import Collection
from typing import Any

import yaml

from visp_trl.errors import UserError
from visp_trl.settings.nesting import MAX_DEPTH, TOO_DEEP

MAX_VALUES = 100_000

_TEXT, _INTEGER, _FLOAT, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "merge"))
_AS_PYYAML = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:bool", _MERGE)
_WHOLE = r"(0|[1-9][0-9_]*)"
_NUMBERS = {
    _INTEGER: re.compile(rf"[-+]?({_WHOLE}|0x[0-9a-fA-F]+)"),
    _FLOAT: re.compile(rf"[-+]?(({_WHOLE}(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))"),
}


def parse_yaml(text: str | bytes, source: object, text_keys: Collection[str] = ()) -> Any:
    """Parse YAML, or raise a `YAMLError`. Keys stay as typed, as do numbers under a setting of `text_keys`."""
    try:
        return _Loader(text, source, text_keys).get_single_data()
    except UserError:
        raise
    except (ValueError, KeyError, AttributeError) as error:  # a value that its !!tag does not fit
        raise yaml.YAMLError(error) from None


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _number_tag(text: str) -> str | None:
    return next((tag for tag, pattern in _NUMBERS.items() if pattern.fullmatch(text)), None)


class _Dumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Text that either reader would take for a number is quoted."""
        is_plain = kind is yaml.ScalarNode and implicit[0]
        return (is_plain and _number_tag(value)) or super().resolve(kind, value, implicit)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes, source: object, text_keys: Collection[str]) -> None:
        super().__init__(text)
        self.source, self.text_keys = source, text_keys
        self.keys_above: list[str | None] = []
        self.sizes: dict[yaml.Node, int] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0] or tag in _AS_PYYAML:
            return tag
        keys = [key for key in self.keys_above if key is not None]
        is_text = keys and keys[-1] in self.text_keys and "reward_options" not in keys
        return _TEXT if is_text else _number_tag(value) or _TEXT

    def compose_node(self, parent: Any, index: Any) -> Any:
        if len(self.keys_above) > MAX_DEPTH:
            raise UserError(f"{self.source} {TOO_DEEP}. Flatten it.")
        is_alias = self.check_event(yaml.AliasEvent)
        self.keys_above.append(index.value if isinstance(index, yaml.ScalarNode) else None)
        node: Any = super().compose_node(parent, index)
        self.keys_above.pop()
        if not is_alias:
            self._measure(node)
            if isinstance(node, yaml.MappingNode):
                self._check_keys([key for key, _ in node.value])
        return node

    def _measure(self, node: yaml.Node) -> None:
        """Refuse aliases that make a short text stand for endless values. One that points above itself has no size."""
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        values = [child[1] if isinstance(child, tuple) else child for child in children]
        self.sizes[node] = 1 + sum(self.sizes.get(value, MAX_VALUES) for value in values)
        if self.sizes[node] > MAX_VALUES:
            raise UserError(f"{self.source} is over the limit of {MAX_VALUES:,} values, counting each use of an alias.")

    def _check_keys(self, keys: list[yaml.Node]) -> None:
        lines: dict[str, int] = {}
        for key in (key for key in keys if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE):
            key.tag, line = _TEXT, key.start_mark.line + 1
            if key.value in lines:
                where = f"lines {lines[key.value]} and {line}" if lines[key.value] != line else f"line {line}"
                raise UserError(f"{self.source} has the key `{key.value}` twice, on {where}. Keep one.")
            lines[key.value] = line
