"""The settings of `visp train-reward`."""

from pathlib import Path

from visp_trl.settings.schema import Section, setting

TEXT_MODEL = "FacebookAI/roberta-base"
PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class RewardTrainingSettings(Section):
    """The flags of `visp train-reward`."""

    data: list[str] = setting(
        ..., "Tables of pairs or ratings, a rating sheet's folder, or scored samples.", min_length=1
    )
    output_dir: Path = setting(..., "The reward's folder.")
    posts: str | None = setting(None, "The table of examples, for data that names them by id.")
    rating: list[str] = setting([], "The columns, criteria or rewards whose mean is a completion's rating.")
    no_pictures: bool = setting(False, "Learn from the completions alone, though the data has images.")
    model: str | None = setting(None, f"The base model. By default {TEXT_MODEL}, or with images {PICTURE_MODEL}.")
    keep_spelling: bool = setting(False, "Let the reward see case, punctuation and hashtags.")
    prompt_template: str | None = setting(None, "The prompt beside an image. By default the target and OCR text.")
    max_prompt_length: int = setting(256, "Tokens of that prompt.", ge=1)
    max_image_tokens: int = setting(256, "As for the policy, whose cache is shared if they are equal.", ge=1)
    max_length: int | None = setting(None, "Refuse a completion with more tokens. By default the model's limit.", ge=4)
    lora_r: int = setting(16, "LoRA's rank, for data with images.", ge=1)
    lora_top_layers: int | None = setting(None, "With images, adapt only so many of the last layers.", ge=1)
    num_train_epochs: float | None = setting(None, "By default as many as make 150 steps, from 1 to 5.", gt=0)
    learning_rate: float | None = setting(None, "By default 3e-5, or with images 3e-4.", gt=0)
    per_device_train_batch_size: int | None = setting(
        None, "Pairs or examples in a step. By default about 32 completions, or with images 16.", ge=1
    )
    save_steps: int = setting(50, "Steps between checkpoints.", ge=1)
    seed: int = setting(42, "For the split, the order and the new weights.", ge=0, lt=2**32)
    overwrite_output_dir: bool = setting(False, "Replace the reward that the folder holds.")
