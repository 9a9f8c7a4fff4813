"""`visp train --help` shows the common flags, and `--help_all` every one."""

from argparse import SUPPRESS, Action, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from visp_trl.cli.flags import add_settings
from visp_trl.settings.algorithms import ALGORITHMS
from visp_trl.settings.loading import DEFAULT_PRESET, presets

USAGE = "%(prog)s [--config PRESET|FILE] [--data PATH] [--SETTING VALUE ...]"
DRY_RUN = "Check the data, models and rewards, show the plan and one prompt, and train nothing."

_EXAMPLES = """\
Train a model with SFT and then RL, and its reward model if that is needed.
Run the same command again to go on with a run.

examples:
  visp train --config smoke       checks the installation, with no download
  visp train --config photos      comments on photos, with no data of yours
  visp train --config cpu --data posts.csv --reward_data mmsd2 --dry_run
  visp train --config vlm --data photos --reward brief.py \\
      --prompt_template "Describe this photo." --output_dir runs/brief"""
_MORE = """\
--help_all lists every setting, with its default. A flag beats --config.
Each stage has the same settings behind --dip_, --sft_ and --ppo_."""
*_OTHER_ALGORITHMS, _LAST_ALGORITHM = ALGORITHMS
_COMMON = {
    "the run": {
        "--config PRESET|FILE": f"{', '.join(presets())} or a YAML file. (default: {DEFAULT_PRESET})",
        "--output_dir DIR": "By default runs/ and the config's name.",
        "--overwrite_output_dir": "Delete the run that is there, and start again.",
        "--dry_run": DRY_RUN,
        "--seed N": "Seeds splits, weights, batches and samples.",
    },
    "data and prompt": {
        "--data PATH": "A table of chats, or of image and any other columns; a folder of tables or of photos; "
        "or a Hub data set. By default the demo set.",
        "--columns OURS=YOURS": "Your table's names for our columns.",
        "--skip_bad_rows": "Leave out, and list, the rows that cannot be used.",
        "--task NAME": "sarcasm, custom, chat or an added task. By default the prompt decides.",
        "--prompt_template TEXT": "The prompt, with columns in braces. By default the table's own, else sarcasm's.",
        "--system_prompt TEXT": "A system message for every row that has none of its own.",
    },
    "model": {
        "--policy_model NAME": "A vision-language or text-only chat model, in place of ViSP.",
        "--sft_model DIR": "Start from this trained model, and skip SFT.",
        "--use_peft": "Train LoRA adapters.",
        "--max_new_tokens N": "Tokens in the longest completion.",
    },
    "reward and algorithm": {
        "--reward SPEC[=WEIGHT]": "One or more of: dip, reader, a built-in, a .py file, or a model's folder or Hub id.",
        "--reward_data PATH": "Labelled posts, on which the reward `dip` trains.",
        "--algorithm NAME": f"{', '.join(_OTHER_ALGORITHMS)} or {_LAST_ALGORITHM}. All take the --ppo_ flags.",
        "--aux_loss FILE[=WEIGHT]": "A file that defines loss(rollout, outputs).",
    },
    "length and speed": {
        "--sft_num_train_epochs X": "Passes over the training data. 0 skips SFT.",
        "--sft_learning_rate X": "SFT's peak learning rate.",
        "--ppo_max_steps N": "Steps of the RL stage. 0 skips it.",
        "--ppo_learning_rate X": "Its peak learning rate.",
        "--ppo_k N": "Completions sampled for each prompt.",
        "--ppo_kl_coef X": "Weight of the KL penalty.",
        "--ppo_per_device_train_batch_size N": "Prompts in a micro-batch.",
        "--ppo_save_steps N": "Steps between checkpoints.",
        "--use_cpu": "Leave the GPU unused.",
    },
    "results": {
        "--report_split NAME": "test, or validation while you tune.",
        "--judge MODEL": "An independent judge for the report.",
        "--report_to NAME": "Also log to an integration, such as tensorboard.",
        "--push_to_hub": "Upload to --hub_model_id, which is private by default.",
        "--hub_model_id OWNER/NAME": "The repository.",
    },
}


def common_help(prog: str, recipe_flags: Mapping[str, FieldInfo] | None = None) -> str:
    """The text of `visp train --help`, or of a recipe's."""
    parser = ArgumentParser(prog, USAGE, _EXAMPLES, _MORE, formatter_class=RawDescriptionHelpFormatter, add_help=False)
    add_settings(parser.add_argument_group("this recipe"), recipe_flags or {})
    for title, flags in _COMMON.items():
        group = parser.add_argument_group(title)
        for entry, meaning in flags.items():
            flag, _, value = entry.partition(" ")
            kind: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
            group.add_argument(flag, help=meaning, **kind)
    return parser.format_help()


class HelpAll(Action):
    """The action of --help_all."""

    def __init__(self, option_strings: list[str], dest: str) -> None:
        super().__init__(option_strings, dest, nargs=0, default=SUPPRESS, help="Show every setting.")

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        print(ArgumentParser.format_help(parser), end="")
        parser.exit()
