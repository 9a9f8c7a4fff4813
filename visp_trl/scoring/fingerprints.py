"""Hash the files that a reward, a judge or a loss depends on, so that a change in place is noticed."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import TINY, inside_run, locate, pinned
from visp_trl.policies.loading import base_models
from visp_trl.scoring.specs import Spec, parse_spec
from visp_trl.settings.reward_options import Options, is_private, texts_in
from visp_trl.storage import digest, file_digest, read_json

CODE_OF, MODEL_IN = "the code of ", "the model in "
"""How the names of the fingerprints in `run.json` start."""
# Cards, reports and whatever else a user keeps in a model's folder change no score.
_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*config.json", "*processor.json", "*.model", "*.spm", "*.jinja"),
    *("tokenizer.json", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.json"),
)
_WRITES = re.compile(r"write\w*|dump|save\w*|to_(csv|json|parquet|pickle)|connect|touch|basicConfig|\w*FileHandler")
_MODE_THAT_WRITES = re.compile(r"[wax][bt+]*|r[bt]?\+[bt]?")


def fingerprint(spec: Spec | str) -> dict[str, str]:
    """A hash of each file that a SPEC reads, or a model's folder holds, by a name that holds no machine's path."""
    return {name: file_digest(path) for name, path in files_of_spec(spec).items()}


def files_of_rewards(specs: Sequence[Spec]) -> dict[str, str]:
    """Hash the plug-ins that SPECs name, the files that those import or read, and the reward models."""
    fingerprints = {}
    for spec in specs:
        hashes = fingerprint(spec)
        if spec.plugin:
            for file, hashed in hashes.items():
                importer = "" if file == spec.plugin.name else f", which {spec.plugin.name} imports"
                name = f"{file}{importer}" if file.endswith(".py") else f"{spec.plugin.name}, in {file}"
                fingerprints[f"{CODE_OF}{name}"] = hashed
        elif hashes:
            fingerprints[f"{MODEL_IN}{spec.source}"] = digest(hashes)
    return fingerprints


def files_of_spec(spec: Spec | str) -> dict[str, Path]:
    """A plug-in with its own modules and data files, or a model's files. What cannot load has none."""
    spec = parse_spec(spec) if isinstance(spec, str) else spec
    if spec.plugin:
        code = code_files(spec.plugin)
        return code | _data_files(code.values(), spec.plugin.resolve().parent, spec.options)
    name = spec.location or (spec.reward_class.default_model if spec.reward_class else "")
    if not name or (spec.reward_class and spec.options.get("url")):
        return {}
    with suppress(UserError):  # loading it says what is wrong
        return _model_files(inside_run(name, "reward"))
    return {}


def code_files(script: Path) -> dict[str, Path]:
    """A file of Python, and every module in its folder that it imports, directly or not, even inside a function."""
    root = script.resolve().parent
    found, waiting = {}, [(script.name, script.resolve())]
    while waiting:
        name, path = waiting.pop()
        if name not in found and path.is_file():
            found[name] = path
            waiting += [(file.relative_to(root).as_posix(), file) for file in _imported_files(path, root)]
    return dict(sorted(found.items()))


def _data_files(modules: Iterable[Path], root: Path, options: Options) -> dict[str, Path]:
    """The files that a plug-in's code or options name. If it writes any, it has none: its log would be a change."""
    nodes: list[ast.AST] = []
    for module in modules:
        with suppress(SyntaxError, ValueError):  # loading it says what is wrong
            nodes += ast.walk(ast.parse(module.read_bytes()))
    if any(isinstance(node, ast.Call) and _may_write(node) for node in nodes):
        return {}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    texts |= {text for name, text in texts_in(options) if not is_private(name, text)}
    # `Path` would raise on a text that is too long for a name.
    inner = [root / text for text in sorted(texts) if text and os.path.isdir(root / text)]  # noqa: PTH112
    folders = [root, *inner, Path.cwd()]
    found: dict[str, Path] = {}
    for text in sorted(texts):
        # A key may be replaced without any score changing.
        if Path(text).suffix not in ("", ".py", ".env") and not is_private(Path(text).stem, text):
            paths = [folder / text for folder in folders if os.path.isfile(folder / text)]  # noqa: PTH113
            found |= {Path(text).name if Path(text).is_absolute() else text: path for path in paths[:1]}
    return found


def _may_write(call: ast.Call) -> bool:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if name != "open":
        return bool(_WRITES.fullmatch(name))
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(value.value) for value in given if isinstance(value, ast.Constant)]
    return owner in ("shelve", "dbm", "os") or any(map(_MODE_THAT_WRITES.fullmatch, modes))


def _imported_files(path: Path, root: Path) -> Iterator[Path]:
    """Where each import would be found, if it is the user's own."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # loading it says what is wrong
        return
    for level, module in (entry for node in ast.walk(tree) for entry in _imports(node)):
        folder = path.joinpath(*[".."] * level).resolve() if level else root
        for part in filter(str.isidentifier, module.split(".")) if folder.is_relative_to(root) else ():
            yield from (folder / f"{part}.py", folder / part / "__init__.py")
            folder /= part


def _imports(node: ast.AST) -> list[tuple[int, str]]:
    """The leading dots and the name of each module that a statement or a call may import."""
    match node:
        case ast.Import(names=names):
            return [(0, alias.name) for alias in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            return [(level, f"{module or ''}.{alias.name}") for alias in names]
        case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
            return [(0, module)] if ast.unparse(function).endswith(("import_module", "__import__")) else []
    return []


def _model_files(name: str) -> dict[str, Path]:
    """The files of a model that can change a score, with those of an adapter's base."""
    if name.startswith(TINY) or not (Path(name).is_dir() or HubId.parse(name)):
        return {}
    folder = Path(name if Path(name).is_dir() else locate(pinned(name)))
    files = {path.name: path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    bases = base_models(folder)
    if not bases and (folder / "adapter_config.json").exists():
        bases = [read_json(folder / "adapter_config.json").get("base_model_name_or_path")]
    for base in (base for base in bases if base and Path(base).resolve() != folder.resolve()):
        files |= {f"base/{file}": path for file, path in _model_files(base).items()}
    return dict(sorted(files.items()))
