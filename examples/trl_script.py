"""An ordinary TRL script, but for one import. It teaches a small model to answer in one short sentence."""

import random

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, TrlParser

from visp_trl import GRPOTrainer  # was: from trl import GRPOTrainer

THINGS = ["door", "boat", "kite", "lamp", "sofa", "coat", "bike", "vase", "tent", "drum"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]


def question(seed: int) -> dict[str, object]:
    chance = random.Random(seed)
    colours, asked = {thing: chance.choice(COLOURS) for thing in THINGS}, chance.choice(THINGS)
    facts = " ".join(f"The {thing} is {colour}." for thing, colour in colours.items())
    text = f"{facts}\nWhat colour is the {asked}?"
    return {"prompt": [{"role": "user", "content": text}], "answer": colours[asked]}


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The nearer to 16 characters the better, as in "The door is red.", with a little more for the right colour."""
    replies = [completion[0]["content"] for completion in completions]
    return [1 - abs(len(text) - 16) / 32 + 0.1 * (word in text) for text, word in zip(replies, answer, strict=True)]


parser = TrlParser(GRPOConfig)
parser.set_defaults(output_dir="runs/colours", max_steps=12, learning_rate=1e-3, max_completion_length=12, beta=0.02)
parser.set_defaults(logging_steps=1, gradient_checkpointing=False, bf16=False)
(config,) = parser.parse_args_and_config()
data = Dataset.from_list([question(seed) for seed in range(200)])
lora = LoraConfig(r=16, target_modules="all-linear")
trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", reward, config, data, peft_config=lora)
trainer.train()
trainer.save_model()
trainer.save_state()
