"""An ordinary TRL script, but for one import. It teaches a small model to look a colour up and answer in one word."""

import random

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, TrlParser

from visp_trl import GRPOTrainer  # was: from trl import GRPOTrainer

THINGS = ["door", "boat", "kite", "lamp", "sofa", "coat", "bike", "vase", "tent", "drum", "sock", "gate", "van", "mug"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]


def question(seed: int) -> dict[str, object]:
    chance = random.Random(seed)
    colours, asked = {thing: chance.choice(COLOURS) for thing in THINGS}, chance.choice(THINGS)
    facts = " ".join(f"The {thing} is {colour}." for thing, colour in colours.items())
    text = f"{facts}\nWhat colour is the {asked}? Answer in one word."
    return {"prompt": [{"role": "user", "content": text}], "answer": colours[asked]}


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The share of the reply's words that are the answer."""
    replies = [completion[0]["content"].lower().replace(".", " ").split() for completion in completions]
    return [words.count(colour) / len(words) if words else 0.0 for words, colour in zip(replies, answer, strict=True)]


parser = TrlParser(GRPOConfig)
parser.set_defaults(output_dir="runs/colours", max_steps=20, learning_rate=1e-3, max_completion_length=8, beta=0.02)
parser.set_defaults(logging_steps=1, gradient_checkpointing=False, bf16=False)
(config,) = parser.parse_args_and_config()
data = Dataset.from_list([question(seed) for seed in range(200)])
lora = LoraConfig(r=16, target_modules="all-linear")
trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", reward, config, data, peft_config=lora)
trainer.train()
trainer.save_state()
