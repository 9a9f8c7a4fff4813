"""Shrink a run's adapter and ranker into the package, where users name it `bundled:NAME`.

    python tools/bundle_model.py runs/witty/model witty --command "visp train --config witty" --commit COMMIT

Every copy that is committed stays in the history, so do this rarely. A later release must still open what users have
trained from the last copy, so give a new model a new name.
"""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from visp_trl.models.pretrained import BUNDLED, BUNDLED_FOLDER
from visp_trl.policies.lora import ADAPTER_WEIGHTS, adapter_base
from visp_trl.policies.processor import PROCESSOR_FILE
from visp_trl.storage import read_json, write_json, write_text

_LEFT_OUT = ("tokenizer*", "chat_template.jinja", "README.md")
_CARD = """# {name}

A LoRA adapter for `{base}`, with its ranker. It learnt from model-written comments and model-labelled ratings. It can
be offensive, and its toxicity filter misses some insults.

At commit `{commit}` of visp-trl, this command trained it:

```sh
{command}
```

`tools/bundle_model.py` then rounded the adapters to bf16, and left out the tokenizer, which is the base's own.
"""


def bundle(model: Path, folder: Path, command: str, commit: str) -> None:
    """Copy a model that was exported as an adapter, at a third of its size."""
    base = adapter_base(model)["policy_model"]
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(*_LEFT_OUT), copy_function=shutil.copyfile)
    for path in folder.rglob(ADAPTER_WEIGHTS):
        halved = {name: weight.to(torch.bfloat16) for name, weight in load_file(path).items()}
        save_file(halved, path, {"format": "pt"})
    for path in folder.rglob(PROCESSOR_FILE):
        write_json(path, read_json(path) | {"tokenizer_of": base})
    card = _CARD.format(name=f"{BUNDLED}{folder.name}", base=base, command=command, commit=commit)
    write_text(folder / "README.md", card)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("name")
    parser.add_argument("--command", required=True, help="The command that trained the model.")
    parser.add_argument("--commit", required=True, help="The commit that it ran on.")
    given = parser.parse_args(argv)
    bundle(given.model, BUNDLED_FOLDER / given.name, given.command, given.commit)


if __name__ == "__main__":
    main()
