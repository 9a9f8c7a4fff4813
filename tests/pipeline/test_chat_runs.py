"""A run on a table with its own prompts: its task, its template, and a whole run from Python."""

import json
import shlex
from types import SimpleNamespace

import pytest
from datasets import Dataset
from files import picture, read_lines, write_lines
from PIL import Image
from smoke_runs import FAST_METRICS, inputs_of
from tiny_models import tiny_vlm

from visp_trl import UserError, load_settings, train
from visp_trl.cli.parser import parse
from visp_trl.hub.cards import data_sentences
from visp_trl.pipeline.export import next_steps
from visp_trl.pipeline.task import with_table_prompts, with_task
from visp_trl.scoring.inference import try_on
from visp_trl.scoring.ranker import save_ranker
from visp_trl.scoring.weighted_sum import WeightedSum

TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def fitted(prompt, tmp_path, **flags):
    settings = load_settings("vlm", output_dir=tmp_path / "run", **flags)
    return with_table_prompts([{"prompt": prompt}], *with_task(settings))


@pytest.mark.parametrize(
    ("prompt", "flags", "template", "task"),
    [
        ("Why?", {}, "{prompt}", "custom"),
        (TURNS, {}, "{prompt}", "chat"),
        (TURNS, {"task": "sarcasm"}, "{prompt}", "sarcasm"),
        (TURNS, {"prompt_template": "{Prompt} In a word."}, "{prompt} In a word.", "custom"),
        (TURNS, {"prompt_template": "{prompt} In a word.", "task": "chat"}, "{prompt} In a word.", "chat"),
    ],
)
def test_a_table_with_prompts_never_gets_the_papers(tmp_path, prompt, flags, template, task):
    settings, chosen = fitted(prompt, tmp_path, **flags)
    assert (settings.prompt_template, chosen.name, settings.written_set) == (template, task, "none")


def test_a_template_or_a_system_prompt_that_the_rows_leave_no_place_for_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no \{prompt\}"):
        fitted("Why?", tmp_path, prompt_template="Answer in a word.")
    with pytest.raises(UserError, match="--system_prompt would have no effect"):
        fitted(TURNS, tmp_path, system_prompt="Be kind.")


def chat_processor(task="chat"):
    return tiny_vlm("llama", prompt_template="{prompt}", task_name=task, extractors={}, needs_target=False)[1]


def test_a_reward_that_takes_messages_for_texts_is_refused_with_the_fix():
    def exact(completions, text, **_):
        return [float(given == right) for given, right in zip(completions, text, strict=True)]

    def short(completions, **_):
        return [len(given.split()) for given in completions]

    def wrong(completions, text, **_):
        return [float(given[0]["content"] != right) for given, right in zip(completions, text, strict=True)]

    def never(text, **_):
        return [0.0] * len(text)

    rows, processor = [{"id": "1", "prompt": TURNS, "text": "Because."}], chat_processor()
    for reward in (exact, short):
        with pytest.raises(UserError, match=rf'`{reward.__name__}`.*completion\[0\]\["content"\]'):
            try_on(WeightedSum.of(reward), processor, rows)
    try_on(WeightedSum.of([wrong, never]), processor, rows)
    try_on(WeightedSum.of([exact, short]), chat_processor("custom"), rows)


def test_the_next_command_has_the_rows_system_message(tmp_path):
    splits, settings = {"test": [{"prompt": TURNS}]}, load_settings("vlm", data="chats.jsonl")
    inputs = SimpleNamespace(settings=settings, processor=chat_processor(), splits=splits, ranker=[])
    save_ranker(WeightedSum([]), tmp_path / "model")
    arguments = parse(shlex.split(next_steps(tmp_path, inputs).splitlines()[-1])[2:])
    assert (arguments.system_prompt, arguments.prompt) == ("Be brief.", "Why?")
    inputs.processor.system_prompt = "Be brief."
    assert "--system_prompt" not in next_steps(tmp_path, inputs)


@pytest.mark.parametrize(("second", "saved"), [("Be brief.", "Be brief."), ("Be kind.", None), (None, None)])
def test_a_system_message_that_all_training_rows_share_is_the_models(tmp_path, second, saved):
    rows = [
        {"system": system, "messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "So."}]}
        | {"split": "train" if n < 2 else "test"}
        for n, system in enumerate(["Be brief.", second, "Be rude."])
    ]
    data = write_lines(tmp_path / "chats.jsonl", rows)
    _, inputs = inputs_of(data=data, policy_model="tiny:llama", ppo_max_steps=0, output_dir=tmp_path / "run")
    assert (inputs.processor.system_prompt, inputs.settings.system_prompt) == (saved, None)
    assert ("system message" in " ".join(data_sentences(inputs.settings, inputs.splits.train, saved))) == (not saved)


@pytest.mark.slow
def test_a_data_set_of_chats_trains_on_a_function_and_every_command_reads_it(tmp_path, visp):
    def is_right(prompts, completions, answer, **_):
        assert (prompts[0][0]["role"], completions[0][0]["role"]) == ("system", "assistant")
        return [
            len(turns[0]["content"]) % 7 + (turns[0]["content"] == right)
            for turns, right in zip(completions, answer, strict=True)
        ]

    def row(at):
        images = [
            Image.open(tmp_path / picture(tmp_path / f"{at}-{n}.png", 10 * at + n, size=32)) for n in range(at % 3)
        ]
        turns = [{"role": "user", "content": f"What is {at}?"}, {"role": "assistant", "content": "this"}]
        return {"messages": turns, "images": images, "answer": "this", "split": "train" if at < 6 else "test"}

    def settings(config, **flags):
        return load_settings(config, output_dir=tmp_path / "run", **flags)

    flags = {"policy_model": "tiny:smolvlm", "algorithm": "grpo", "system_prompt": "Be brief.", "use_cpu": True}
    flags |= {"sft_max_steps": 1, "ppo_max_steps": 1, "threads": 1, "skip_metrics": FAST_METRICS[1:]}
    model = train(settings("smoke", data=Dataset.from_list(list(map(row, range(9)))), reward=[is_right], **flags))

    stored = settings(tmp_path / "run" / "config.yaml")
    assert (stored.task, stored.reward, stored.from_recipe) == ("chat", [], ["is_right"])
    with pytest.raises(UserError, match="is_right"):
        train(stored)
    assert train(settings(tmp_path / "run" / "config.yaml", reward=is_right)) == model

    visp("generate", "--model", model, "--data", stored.data, "--output", tmp_path / "out.jsonl")
    assert len(read_lines(tmp_path / "out.jsonl")) == 9
    (tmp_path / "turns.py").write_text("def reward(prompts, **_):\n    return list(map(len, prompts))\n")
    for more, turns in ([], 1), (["--model", model], 2):
        printed = visp("score", "--data", stored.data, "--reward", tmp_path / "turns.py", *more).out
        assert [json.loads(line)["score"] for line in printed.splitlines()] == [turns] * 9
    visp("evaluate", "--model", model, "--data", stored.data, "--output_dir", tmp_path / "report", *FAST_METRICS)
