"""A recipe's own flags, and the answers to TRL's."""

import dataclasses
import math
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import trl

from visp_trl import UserError, load_settings, open_run, run_recipe
from visp_trl.errors import did_you_mean
from visp_trl.pipeline.run_record import note, read_record
from visp_trl.settings.loading import flat_fields, flatten, to_yaml, with_changes
from visp_trl.settings.recipe_options import load_with_options, option_fields, options_of
from visp_trl.settings.trl_names import COUNTERPARTS, our_name_for


@dataclass
class Options:
    pull: float = field(default=0.5, metadata={"help": "Up to 100% of the pull."})
    d_model: int = 8
    layers: list[int] | None = None
    side: Literal["left", "right"] = "left"
    teacher: Path | None = None
    detach: bool = False

    def __post_init__(self):
        if self.pull < 0:
            raise ValueError("pull must not be negative")


def given(*flags):
    calls = []
    run_recipe(lambda *arguments: calls.append(arguments), list(map(str, flags)), options=Options)
    return calls[0]


def test_a_flag_beats_the_file_and_the_stored_config_repeats_both(tmp_path, refused):
    (config := tmp_path / "mine.yaml").write_text("extends: smoke\npull: 1e-2\nd_model: 4\n")
    settings, options = given("--config", config, "--d_model", 2, "--layers", 1, 3, "--detach", "--teacher", "a/b")
    assert options == Options(0.01, 2, [1, 3], "left", Path("a/b"), True)
    config.write_text(to_yaml(settings))
    assert "\npull: 0.01\n" in config.read_text()
    assert given("--config", config) == (settings, options) and load_settings(config) == settings
    assert options_of(with_changes(flatten(settings), pull=3), Options).pull == 3
    assert "a recipe with flags of its own (pull," in refused("train", "--config", config)


def test_a_flag_may_be_infinite_none_a_choice_of_numbers_or_a_dict(tmp_path):
    @dataclass
    class Wider:
        limit: float = math.inf
        cap: float | None = 3
        heads: Literal[1, 2] = 1
        weights: dict[str, float] = field(default_factory=dict)
        label: str = ""

    settings, options = load_with_options("smoke", Wider, cap="null", heads="2", weights="{a: 1e-2}", label="null")
    assert options == Wider(math.inf, None, 2, {"a": 0.01}, "null")
    (config := tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_with_options(config, Wider)[1] == options


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--help"], r"this recipe:\s+--pull X\s+Up to 100% of the pull. \(default: 0.5\)"),
        (["--help_all"], r"--side left\|right"),
        (["--pul", 1], "Did you mean --pull"),
        (["--pull", "nan"], "--pull is 'nan'"),
        (["--pull", -1], "pull must not be negative"),
    ],
)
def test_the_flags_are_shown_and_checked(capsys, flags, message):
    with pytest.raises(SystemExit):
        given(*flags)
    assert re.search(message, "".join(capsys.readouterr()))


def test_a_faulty_dataclass_is_refused():
    for fields, message in [(("seed", int), "cannot be called --seed"), (("net", Options.__init__.__class__), "type")]:
        with pytest.raises(UserError, match=message):
            option_fields(dataclasses.make_dataclass("Mine", [fields]))
    with pytest.raises(UserError, match="needs --width"):
        load_with_options("smoke", dataclasses.make_dataclass("Mine", [("width", int)]))


@pytest.mark.slow
def test_the_flags_count_on_a_resume(run, tmp_path):
    def reopen(options, **flags):
        with open_run(load_with_options("smoke", options, output_dir=copy, use_cpu=True, threads=1, **flags)[0]):
            pass

    copy = shutil.copytree(run, tmp_path / "run")
    stored = load_with_options("smoke", Options)[0]
    note(copy, settings=read_record(copy)["settings"] | stored.recipe_options | {"recipe_flags": ["pull"]})
    reopen(Options)
    with pytest.raises(UserError, match=r"--pull: was 0\.5, now 1\.0"):
        reopen(Options, pull=1)
    with pytest.raises(UserError, match=r"--pull: was 0\.5, now None"):
        reopen(None)


def test_every_flag_of_a_trl_command_is_answered_at_once(refused):
    message = refused(
        "train", "--num_generations", 8, "--beta=0.1", "--learning-rate", 1, "--ppo_epsilon", 1, "--top_p", 1
    )
    hints = [line.partition(". ")[2] for line in message.splitlines()]
    assert hints[:4] == [
        "Use --ppo_k.",
        "Use --ppo_kl_coef.",
        "Use --sft_learning_rate or --ppo_learning_rate.",
        "Use --ppo_clip_range.",
    ]
    assert "no counterpart" in hints[4]
    with pytest.raises(UserError, match=r"`dataset_name`. Use data.\n.*`max_completion_length`. Use max_new_tokens"):
        load_settings("smoke", dataset_name="posts", max_completion_length=8)


def test_the_counterparts_are_of_trls_settings_and_name_ours():
    configs = (trl.GRPOConfig, trl.RLOOConfig, trl.DPOConfig, trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments)
    theirs = {field.name for config in configs for field in dataclasses.fields(config)}
    listed = {name for names in COUNTERPARTS for name in names.split()}
    assert len(listed & theirs) > 30 and not listed & flat_fields().keys()
    assert all(our_name_for(name, flat_fields()).startswith(" Use ") for name in listed)
    unanswered = [name for name in theirs - flat_fields().keys() if not our_name_for(name, flat_fields())]
    assert [name for name in unanswered if did_you_mean(name, flat_fields())] == []
