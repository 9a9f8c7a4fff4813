"""A config and --reward_options mean what was typed, at any depth."""

import pytest

from visp_trl import UserError, load_settings
from visp_trl.settings.loading import column_map, to_yaml

DEEP = "[" * 2000 + "]" * 2000
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


def load(folder, text):
    (folder / "run.yaml").write_text(text)
    return load_settings(folder / "run.yaml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("1e-4", 1e-4), ("1.5E3", 1500.0), ("-.5", -0.5), ("1_000", 1000), ("no", False), ("null", None)],
        *[("00501", "00501"), ("1:30", "1:30"), ("2024-01-02", "2024-01-02"), ("'1e-4'", "1e-4"), ("'no'", "no")],
        ("{on: 1, 0.50: 2, data: 3}", {"on": 1, "0.50": 2, "data": 3}),
    ],
)
def test_an_option_is_the_same_in_a_file_a_flag_and_a_stored_config(tmp_path, typed, meant):
    options = f"{{brief: {{limit: {typed} }}}}"
    in_file = load(tmp_path, f"reward_options: {options}")
    for settings in (in_file, load_settings(None, reward_options=options), load(tmp_path, to_yaml(in_file))):
        assert repr(settings.reward_options["brief"]["limit"]) == repr(meant)


def test_a_setting_is_what_its_flag_would_be(tmp_path):
    settings = load(tmp_path, "sft_learning_rate: 1e-4\nseed: 010\noutput_dir: 1.10\ndata: 1e5\nmixed_precision: no")
    assert (settings.sft.learning_rate, settings.seed, settings.mixed_precision) == (1e-4, 10, "no")
    assert (settings.output_dir, settings.data) == ("1.10", "1e5")


def test_a_merged_key_may_be_given_again(tmp_path):
    settings = load(tmp_path, "reward_options: {a: &shared {low: 1, top: 2}, b: {<<: *shared, top: 3}}")
    assert settings.reward_options["b"] == {"low": 1, "top": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nk: 2\n'seed': 3", "the key `seed` twice, on lines 1 and 3"),
        ("reward_options: {brief: {limit: 1, limit: 2}}", "the key `limit` twice, on line 1"),
        (f"reward_options: {DEEP}", "nested over the limit of 50"),
        ("reward_options: &loop {brief: *loop}", "over the limit of 100,000 values"),
        (ALIASES, "over the limit of 100,000 values"),
        ("seed: !!int many", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_in_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"brief": {"limit": 1}, "brief": {}}', "the key `brief` twice"),
        ("{brief: {limit: 1, limit: 2}}", "the key `limit` twice"),
        (DEEP, "nested over the limit"),
        (f"brief: {DEEP}", "nested over the limit"),
        ('{"a":' * 70 + "1" + "}" * 70, "nested over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_options_in_doubt_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        load_settings(None, reward_options=options)


@pytest.mark.parametrize(("version", "is_given"), [(1, False), (2, True)])
def test_what_format_1_stored_without_effect_is_not_taken_as_given(tmp_path, version, is_given):
    settings = load(tmp_path, f"format_version: {version}\nsft_model: sft\nmax_new_tokens: 9\nwithhold_toxic: false")
    assert [name in settings.given for name in ("max_new_tokens", "withhold_toxic")] == [is_given] * 2


def test_a_column_is_mapped_once():
    with pytest.raises(UserError, match="maps `text` twice"):
        column_map(["text=Comment", "Text=Reply"])
