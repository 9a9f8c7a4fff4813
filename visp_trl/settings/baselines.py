"""The settings of a baseline, and its presets."""

from pathlib import Path
from typing import Any, Literal

import yaml

from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import Part, Precision, ReportSettings, setting

Kind = Literal["causal", "seq2seq", "captioner", "completion", "chat", "vision_chat"]


class BaselineSettings(ReportSettings):
    kind: Kind = setting(..., "The first three are fine-tuned, the others prompted.")
    model: str = setting(..., "A folder or a Hub id.")
    data: str | None = setting(None, "A table, a folder of tables or a Hub data set. By default the demo set.")
    columns: list[str] = setting([], "Your table's names for our columns, as OURS=YOURS.")
    skip_bad_rows: bool = setting(False, "Leave out, and list, the rows that cannot be used.")
    output_dir: str = setting(..., "By default runs/ and the preset's name.")
    report_split: Literal["validation", "test"] = setting("test", "The split that is scored.")
    detector: str | None = setting(None, "A trained DIP, for the DIP score.")
    seed: int = setting(42, "Seeds splits, batches and samples.", ge=0, lt=2**32)
    mixed_precision: Precision = setting("auto", "auto is bf16 where the hardware has it.")
    use_cpu: bool = setting(False, "Leave the GPU unused.")
    threads: int | None = setting(None, "CPU threads. By default OMP_NUM_THREADS, or one for each core.", ge=1)
    prompt_parts: list[Part] = setting(["ocr"], "What joins the target in the prompt.")
    ocr_extractor: str | None = setting(None, "easyocr or rapidocr.")
    default_ocr_extractor: str = setting("easyocr", "The OCR tool where neither that flag nor the table names one.")
    caption_extractor: str | None = setting(None, "blip or smolvlm.")
    objects_extractor: str | None = setting(None, "yolo or detr.")
    max_prompt_length: int = setting(256, "Tokens of the prompt that the model reads.", ge=8)
    max_new_tokens: int = setting(64, "Tokens in the longest completion.", ge=2)
    decoding: Literal["sample", "beam", "greedy"] = setting("sample", "How each example's one completion is decoded.")
    temperature: float = setting(1.0, "Temperature of sampling.", gt=0)
    top_k: int = setting(0, "Sample from this many likeliest tokens; 0 is all.", ge=0)
    num_train_epochs: float = setting(20, "Passes over the data.", gt=0)
    max_steps: int = setting(-1, "Optimizer steps, in place of epochs.", ge=-1)
    per_device_train_batch_size: int = setting(16, "Examples in a batch.", ge=1)
    learning_rate: float = setting(1e-4, "AdamW's peak learning rate.", ge=0)
    warmup_steps: float = setting(100, "Steps of warm-up; below 1, a share of the training.", ge=0)


def baseline_presets() -> dict[str, dict[str, Any]]:
    return yaml.safe_load((Path(__file__).parent / "baselines.yaml").read_bytes())


def load_baseline(preset: str, **overrides: Any) -> BaselineSettings:
    known = baseline_presets()
    if preset not in known:
        raise UserError(
            f"There is no baseline `{preset}`.{did_you_mean(preset, known)} Choose from {', '.join(known)}."
        )
    return validated(BaselineSettings, {"output_dir": str(Path("runs", preset))} | known[preset] | overrides)
