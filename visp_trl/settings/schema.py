"""Every setting, with its type, default and meaning. A stage's settings are flags under its prefix."""

import re
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from visp_trl.settings.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, Algorithm, defaults_of
from visp_trl.settings.from_python import as_source

BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch32-224-in21k"
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOXICITY_MODEL = "unitary/toxic-bert"

if TYPE_CHECKING:
    AlgorithmName = str
else:
    AlgorithmName = Literal[*ALGORITHMS]
Fusion = Literal["cls", "tokens", "none"]
Part = Literal["ocr", "caption", "objects"]
Precision = Literal["auto", "no", "bf16", "fp16"]
Control = Literal["length", "strength"]
Length = Literal["any", "short", "medium", "long"]
Strength = Literal["any", "mild", "strong"]
SlowMetric = Literal["meteor", "sent_bert", "incongruity", "toxicity"]
FUSIONS = get_args(Fusion)
PARTS = get_args(Part)
CONTROLS = get_args(Control)
DEFAULT_EXTRACTORS = {"ocr": "easyocr", "caption": "blip", "objects": "yolo"}
STAGES = ("dip", "sft", "ppo")


class Source(IntEnum):
    """Where a value that is not a preset's came from. Each beats those before it."""

    STORED = 1
    FILE = 2
    FLAG = 3


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """Declare a setting: its default, its line in `--help_all`, and pydantic's limits."""
    return Field(default, description=meaning, **limits)


class Section(BaseModel):
    """A group of settings that refuses unknown names and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Stage(Section):
    """The schedule of one training stage, with the names and meanings of Transformers' `TrainingArguments`."""

    num_train_epochs: float = setting(3, "Passes over the data. 0 skips SFT or the RL stage.", ge=0)
    max_steps: int = setting(-1, "Optimizer steps, in place of epochs. 0 skips SFT or the RL stage.", ge=-1)
    per_device_train_batch_size: int = setting(16, "Examples in a micro-batch.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Micro-batches in a step.", ge=1)
    learning_rate: float = setting(1e-4, "AdamW's peak learning rate.", ge=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = setting(
        "linear", "How the learning rate decays."
    )
    warmup_steps: float = setting(0.05, "Steps of warm-up; below 1, a share of the stage.", ge=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm; 0 is no clipping.", ge=0)
    logging_steps: int = setting(10, "Steps between lines of metrics.jsonl.", ge=1)
    save_steps: int = setting(200, "Steps between checkpoints.", ge=1)
    save_total_limit: int = setting(2, "Checkpoints to keep while training, beside the best one.", ge=1)
    eval_steps: int | None = setting(None, "Steps between validations. By default there are none.", ge=1)

    @property
    def skipped(self) -> bool:
        return self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs == 0)


_BEST = "Validate at each checkpoint and keep the best by this. By default the last is kept."
_POLICY_METRIC = re.compile("loss|reward|reward/.+")


class DIPSettings(Stage):
    learning_rate: float = setting(2e-5, "AdamW's peak learning rate for the two encoders.", ge=0)
    head_learning_rate: float = setting(5e-5, "The learning rate for the other layers.", ge=0)
    metric_for_best_model: Literal["accuracy", "f1"] | None = setting(None, _BEST)
    text_model: str = setting(BERT, "The text encoder.")
    image_model: str = setting(VIT, "The vision encoder.")
    model: str | None = setting(None, "Go on training this saved DIP, in place of a new one on those encoders.")
    freeze_image_tower: bool = setting(False, "Freeze the vision encoder, and cache its outputs on disk.")
    calibrate: bool = setting(False, "After training, fit the output's bias to the validation split.")
    borrow_missing_images: bool = setting(False, "Lend a post whose image is missing a random one from the folder.")


class PolicyStage(Stage):
    """A stage that trains the policy. The `--sft_` flags are just these."""

    metric_for_best_model: str | None = setting(None, f"loss, reward or reward/NAME. {_BEST}")
    early_stopping_patience: int | None = setting(
        None, "Stop once so many checkpoints in a row have not improved that metric.", ge=1
    )

    @property
    def is_chosen_by_reward(self) -> bool:
        return self.metric_for_best_model not in (None, "loss") and not self.skipped

    @field_validator("metric_for_best_model")
    @classmethod
    def _known_metric(cls, name: str | None) -> str | None:
        if name is not None and not _POLICY_METRIC.fullmatch(name := name.removeprefix("eval_")):
            raise ValueError("it must be loss, reward, or reward/NAME for one reward's own value")
        return name


class RLSettings(Section):
    """The RL stage's own settings, with ViSP's defaults. An algorithm's file may give others."""

    k: int = setting(5, "Completions sampled for each prompt.", ge=1)
    temperature: float = setting(1.0, "Temperature of the rollouts.", gt=0)
    top_k: int = setting(0, "Sample rollouts from this many likeliest tokens; 0 is all.", ge=0)
    min_new_tokens: int = setting(1, "Tokens before a completion may end.", ge=0)
    num_passes: int = setting(2, "Optimizer steps on each rollout.", ge=1)
    estimator: Literal["leave_one_out", "gae"] = setting("leave_one_out", "The advantage estimator.")
    best_only: bool = setting(False, "Apply the RL loss to each prompt's best completion alone.")
    whiten_advantages: bool = setting(True, "Give a step's advantages mean 0 and variance 1.")
    clip_range: float = setting(0.2, "ε: how far a token's ratio may move from 1.", gt=0)
    kl_coef: float = setting(0.05, "β: weight of the KL from the reference policy.", ge=0)
    reference_momentum: float = setting(
        0.999, "Momentum of the moving-average reference policy; 1 freezes it.", ge=0, le=1
    )
    gamma: float = setting(1.0, "GAE's discount.", ge=0, le=1)
    gae_lambda: float = setting(0.95, "GAE's λ.", ge=0, le=1)
    value_coef: float = setting(0.1, "Weight of the value head's loss.", ge=0)
    value_clip_range: float = setting(0.2, "How far a value may move from the rollout's.", gt=0)
    weight: float = setting(1.0, "λ_ppo at the end of its ramp.", ge=0)
    ramp: float = setting(1.0, "The share of the stage over which λ_ppo rises from 0; 0 is no ramp.", ge=0, le=1)
    ce_weight: float = setting(1.0, "Weight of the references' cross-entropy.", ge=0)
    contrastive_weight: float = setting(0.5, "λ_cl: weight of the contrastive term.", ge=0)
    ranking_weight: float = setting(0.0, "Weight of the loss that makes better completions likelier.", ge=0)
    contrastive_temperature: float = setting(0.07, "τ of the contrastive term.", gt=0)
    tie_patience: int = setting(20, "Stop if no reward has told two completions apart in this many rollouts.", ge=1)


class PPOSettings(RLSettings, PolicyStage):
    """The `--ppo_` flags: the RL stage, with any algorithm."""

    num_train_epochs: float = setting(1, "Passes over the data. 0 skips the RL stage.", ge=0)
    learning_rate: float = setting(1e-5, "AdamW's peak learning rate.", ge=0)


class InferenceSettings(Section):
    """How a trained model generates."""

    k: int = setting(5, "Completions generated at inference, of which the best is returned.", ge=1, le=256)
    decoding: Literal["sample", "beam", "greedy"] = setting("sample", "How they are decoded.")
    temperature: float = setting(1.0, "Temperature of sampling at inference, and not of the rollouts.", gt=0)
    top_k: int = setting(0, "Sample at inference from this many likeliest tokens; 0 is all.", ge=0)
    length: Length = setting("any", "Up to 10 words, 11 to 19, or more. Needs a model trained with --controls length.")
    strength: Strength = setting("any", "How sarcastic. Needs a model trained with --controls strength.")


class RunSettings(Section):
    """The run's folder, machine and data."""

    output_dir: str | None = setting(None, "The run's folder. By default runs/ and the config's name.")
    overwrite_output_dir: bool = setting(False, "Delete the run that is in the folder, and start again.")
    keep_optimizer_state: bool = setting(False, "Keep a finished stage's optimizer state, which training on uses.")
    seed: int = setting(42, "Seeds splits, weights, batches and samples.", ge=0, lt=2**32)
    mixed_precision: Precision = setting("auto", "auto is bf16 where the hardware has it.")
    use_cpu: bool = setting(False, "Leave the GPU unused.")
    threads: int | None = setting(
        None, "CPU threads for each process. By default OMP_NUM_THREADS, or its share of the cores.", ge=1
    )
    dataloader_num_workers: int | None = setting(
        None, "Processes that decode images ahead. By default 2 on a GPU.", ge=0
    )
    gradient_checkpointing: bool = setting(False, "Recompute activations to save memory.")
    report_to: list[str] = setting([], "Transformers' integrations, such as tensorboard.")
    report_split: Literal["validation", "test"] = setting("test", "The split that is scored at the end.")
    validation_posts: int | None = setting(None, "Validate SFT and RL on this many examples. By default all.", ge=1)
    skip_bad_rows: bool = setting(False, "Leave out, and list, the rows that cannot be used.")
    reward_data: str | None = setting(None, "DIP's data: a table of image, text and label, or MMSD2.0's folder.")
    reward_images: str | None = setting(None, "The folder of that data's images.")
    data: str | None = setting(
        None, "A table, a folder of tables or of photos, or a Hub data set. By default the demo set."
    )
    fetch_images: bool = setting(False, "Download the images that the table gives as URLs, and cache them.")
    optional_target: bool = setting(False, "A row whose target is blank asks for a comment on the picture itself.")
    columns: list[str] = setting([], "Your table's names for our columns, as OURS=YOURS.")
    dip: DIPSettings = DIPSettings()

    @field_validator("data", "reward_data", mode="before")
    @classmethod
    def _with_dataset_saved(cls, data: Any) -> Any:
        return as_source(data)

    @property
    def folder(self) -> Path:
        """The run's folder, which `output_dir` names."""
        return Path(str(self.output_dir))


class PolicySettings(Section):
    """The policy, its prompt, and what it learns from."""

    policy_model: str | None = setting(None, "A vision-language or text-only chat model, in place of ViSP.")
    max_image_tokens: int = setting(
        256, "The most tokens for a --policy_model's image. SmolVLM gets more tiles at 320, 640 and 1088.", ge=4
    )
    task: str | None = setting(None, "sarcasm, custom, chat or an added task. By default the prompt decides.")
    prompt_template: str | None = setting(
        None, "The prompt, with columns in braces. By default the table's own, else the paper's."
    )
    completion_template: str | None = setting(None, "Makes the reference from columns: {answer}, or {total:json}.")
    system_prompt: str | None = setting(None, "A system message for every row that has none of its own.")
    text_model: str = setting("facebook/bart-base", "Any Transformers encoder-decoder.")
    image_encoder: str = setting("dandelin/vilt-b32-mlm", "A ViLT, a ViT to start a ViLT from, or a SigLIP.")
    vilt_tokenizer: str = setting(BERT, "The tokenizer of a ViLT that starts from a ViT.")
    freeze_image_encoder: bool = setting(False, "Freeze the vision encoder, and cache its outputs on disk.")
    fusion: Fusion = setting("cls", "What the text model gets from the vision encoder.")
    prompt_parts: list[Part] = setting(["ocr"], "What joins the target in the prompt.")
    controls: list[Control] = setting([], "Teach the model to obey --length or --strength.")
    extra_text: str | None = setting(None, "A table of text and label, or MMSD2.0's folder: more sarcasm for SFT.")
    written_set: Literal["none", "scenes", "posts", "witty"] = setting(
        "none", "The package's model-written comments for SFT, and its ratings for the `reader` reward."
    )
    own_comments: bool = setting(False, "Learn the table's comments alone, and take only the ratings of that set.")
    ocr_extractor: str | None = setting(None, "easyocr or rapidocr. By default the prepared table's, else easyocr.")
    default_ocr_extractor: str = setting("easyocr", "The OCR tool where neither that flag nor the table names one.")
    caption_extractor: str | None = setting(None, "blip or smolvlm. By default the prepared table's, else blip.")
    objects_extractor: str | None = setting(None, "yolo or detr. By default the prepared table's, else yolo.")
    max_prompt_length: int = setting(
        256, "Tokens of a filled template; if you give it, of a row's own prompt too.", ge=8
    )
    max_new_tokens: int = setting(64, "The most tokens to generate. References are never cut in training.", ge=2)
    ce_reduction: Literal["mean", "sum"] = setting("mean", "Cross-entropy over a completion's tokens; the paper sums.")
    sft_model: str | None = setting(None, "Start the RL stage from this saved policy, with its prompt, and skip SFT.")
    reward: list[str] = setting(["dip"], "SPEC[=WEIGHT] for each reward of the weighted sum.")
    aux_loss: list[str] = setting([], "FILE[=WEIGHT] for each further loss. A file defines loss(rollout, outputs).")
    from_recipe: list[str] = setting([], "A run notes its recipe's own rewards and losses here. A rerun needs them.")
    algorithm: AlgorithmName = setting(
        DEFAULT_ALGORITHM, "The RL stage's algorithm. Each takes the --ppo_ flags, with defaults of its own."
    )
    ranker: list[str] = setting([], "The rewards that rank completions at inference. By default those of training.")
    withhold_toxic: bool | None = setting(
        None, "Save --toxicity_model with the model, to filter its completions. By default an existing filter stays."
    )


class ReportSettings(Section):
    """The report's judge and metrics."""

    judge: str | None = setting(None, "An independent text classifier (`visp train-judge`), or llm_judge:MODEL.")
    reward_options: dict[str, dict[str, Any]] = setting({}, "Each reward's options, by its name, as JSON or YAML.")
    sentence_model: str = setting(SENTENCE_MODEL, "For Sent-BERT and relevance.")
    incongruity_model: str = setting("openai/clip-vit-base-patch32", "A CLIP or SigLIP, for image-text incongruity.")
    toxicity_model: str = setting(TOXICITY_MODEL, "A text classifier with a class named toxic.")
    skip_metrics: list[SlowMetric] = setting([], "Slow metrics to leave out.")
    report_by: list[str] = setting([], "Columns by whose values the report splits its headline figures.")
    report_posts: int | None = setting(
        None, "Score this many of the split's examples, drawn by the seed. By default all.", ge=1
    )


class LoRASettings(Section):
    """LoRA, under TRL's flags."""

    use_peft: bool = setting(False, "Train LoRA adapters in the text model.")
    lora_r: int = setting(16, "LoRA's rank.", ge=1)
    lora_alpha: int = setting(32, "LoRA's alpha.", ge=1)
    lora_dropout: float = setting(0.05, "LoRA's dropout, in SFT.", ge=0, lt=1)
    lora_target_modules: list[str] = setting([], "The linear layers to adapt, such as q_proj. By default all.")
    lora_top_layers: int | None = setting(
        None, "Adapt only so many of a --policy_model's last layers, which saves the backward pass below them.", ge=1
    )
    use_rslora: bool = setting(False, "Scale by alpha over the rank's square root.")
    use_dora: bool = setting(False, "Decompose updates into size and direction.")
    load_in_4bit: bool = setting(False, "Hold a --policy_model's decoder in 4 bits, under the adapters.")
    lora_export: Literal["merged", "adapter"] = setting("merged", "What model/ holds.")


class HubSettings(Section):
    """Uploads to the Hub."""

    push_to_hub: bool = setting(
        False, "Upload checkpoints and the final model. All stay in the history, and count against your quota."
    )
    hub_model_id: str | None = setting(None, "The repository, as owner/name.")
    hub_private_repo: bool = setting(True, "Create it as private; false makes it public.")
    hub_replace: bool = setting(False, "Replace another run's model in the repository.")


class Settings(HubSettings, ReportSettings, LoRASettings, InferenceSettings, PolicySettings, RunSettings):
    """All the settings of a run, as `load_settings` returns them. `visp train --help_all` describes each.

    A stage's settings are nested: the flag `--ppo_k` is `settings.ppo.k`.
    """

    sft: PolicyStage = PolicyStage()
    ppo: PPOSettings = PPOSettings()
    recipe_options: dict[str, Any] = {}
    """The values of the recipe's own flags, which are stored under their own names."""
    _given: dict[str, Source] = PrivateAttr({})
    _reward_functions: list[Callable[..., Any]] = PrivateAttr([])

    @property
    def reward_functions(self) -> list[Callable[..., Any]]:
        """The functions that `reward` was given in Python. No file can hold them, so it keeps only its SPECs."""
        return self._reward_functions

    @property
    def has_reward(self) -> bool:
        return bool(self.reward or self.reward_functions)

    @property
    def given(self) -> dict[str, Source]:
        """The flat names that did not come from a preset or the defaults."""
        return self._given

    @property
    def rl_algorithm(self) -> Algorithm:
        """What the chosen algorithm declares of itself."""
        return ALGORITHMS[self.algorithm]

    def __eq__(self, other: object) -> bool:
        """Compare by the values, wherever they came from."""
        return isinstance(other, Settings) and vars(self) == vars(other)

    @model_validator(mode="before")
    @classmethod
    def _with_algorithm_defaults(cls, values: Any) -> Any:
        if isinstance(given := values.get("ppo", {}), dict):
            return values | {"ppo": defaults_of(values.get("algorithm", DEFAULT_ALGORITHM)) | given}
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _with_functions_apart(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        given = values.get("reward") if isinstance(values, dict) else None
        rewards = list(given) if isinstance(given, list | tuple) else [given]
        if not any(map(callable, rewards)):
            return validate(values)
        settings = validate(values | {"reward": [reward for reward in rewards if not callable(reward)]})
        settings._reward_functions = list(filter(callable, rewards))
        return settings
