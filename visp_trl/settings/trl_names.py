"""Answer a setting of TRL's or Transformers' with our name for it."""

import re
from collections.abc import Collection

# Their names, and what to give in their place. A stage's setting that only lacks its prefix needs no line.
COUNTERPARTS = {
    "model_name_or_path": "--policy_model, or --sft_model for a policy that was trained here",
    "model_revision": "--policy_model, with a folder that holds that revision",
    "sft_model_path": "--sft_model",
    "dataset_name datasets": "--data",
    "dataset_train_split dataset_test_split test_split_size": "a `split` column in --data, and --report_split",
    "dataset_text_field": "--columns text=NAME",
    "reward_funcs reward_model_name_or_path reward_model_path": "--reward",
    "reward_weights": "--reward SPEC=WEIGHT",
    "num_generations": "--ppo_k",
    "num_generations_eval": "--k",
    "beta": "--ppo_kl_coef",
    "epsilon cliprange": "--ppo_clip_range",
    "cliprange_value": "--ppo_value_clip_range",
    "vf_coef": "--ppo_value_coef",
    "lam": "--ppo_gae_lambda",
    "num_iterations num_ppo_epochs": "--ppo_num_passes",
    "normalize_advantages whiten_rewards": "--ppo_whiten_advantages",
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": "--ppo_reference_momentum",
    "loss_type": "--algorithm, or --aux_loss for a further term",
    "max_completion_length response_length": "--max_new_tokens",
    "max_length max_seq_length": "--max_prompt_length and --max_new_tokens",
    "max_pixels min_pixels": "--max_image_tokens",
    "generation_batch_size steps_per_generation": (
        "--ppo_per_device_train_batch_size, which counts prompts, and --ppo_gradient_accumulation_steps"
    ),
    "per_device_eval_batch_size": "--sft_per_device_train_batch_size or --ppo_per_device_train_batch_size",
    "bf16 bf16_full_eval": "--mixed_precision bf16",
    "fp16 fp16_full_eval": "--mixed_precision fp16",
    "dtype torch_dtype": "--mixed_precision",
    "activation_checkpointing": "--gradient_checkpointing",
    "load_in_8bit": "--load_in_4bit",
    "warmup_ratio": "--sft_warmup_steps or --ppo_warmup_steps, which below 1 is a share",
    "eval_strategy evaluation_strategy do_eval": "--sft_eval_steps or --ppo_eval_steps",
    "save_strategy": "--sft_save_steps or --ppo_save_steps",
    "logging_strategy": "--sft_logging_steps or --ppo_logging_steps",
    "load_best_model_at_end greater_is_better": "--sft_metric_for_best_model or --ppo_metric_for_best_model",
    "hub_token": "`hf auth login`, or the variable HF_TOKEN",
    "data_seed": "--seed",
    "run_name": "--output_dir, whose name the run takes",
    "resume_from_checkpoint": "the same --output_dir: a run resumes by itself",
    "log_completions num_completions_to_print": "--report_to, which gets the samples that samples.jsonl always has",
}
_BY_NAME = {name: ours for names, ours in COUNTERPARTS.items() for name in names.split()}
# Those that the recipe lacks, and for which a likeness of spelling would mislead.
_ONLY_THEIRS = re.compile(
    r"(use_)?(vllm|liger|adam|optim|fsdp|deepspeed|ddp|bnb|torch_compile|packing|entropy|sapo|vespo|label_smoothing)"
    r"(_.+)?|top_p|min_p|repetition_penalty|epsilon_high|delta|scale_rewards|importance_sampling_level"
    r"|mask_truncated_completions|top_entropy_quantile|attn_implementation|trust_remote_code|dataset_config"
    r"|remove_unused_columns|(assistant|completion)_only_loss|lora_(modules_to_save|task_type|target_parameters)"
    r"|(generation|chat_template|model_init|lr_scheduler|gradient_checkpointing)_kwargs|do_train|tf32"
    r"|activation_checkpointing_kwargs|chat_template_path|disable_dropout|enable_jit_checkpoint|(eos|pad)_token"
    r"|dataloader_(drop_last|in_order|persistent_workers|pin_memory)|eval_(accumulation_steps|on_start)|ld_alpha"
    r"|log_completions_hub_repo|logging_first_step|loss_weights|reward_clip_range|save_only_model"
    r"|skip_memory_metrics|use_(cache|weighting)"
)


def our_name_for(name: str, known: Collection[str]) -> str:
    """Say what takes the place of `name`, as a sentence to append to a message. Empty if it is not one of theirs.

    Args:
        name: The unknown setting, without its dashes.
        known: The settings that the command does take.
    """
    name = name.replace("-", "_")
    unprefixed = re.sub("^(sft|ppo)_", "", name)  # as in --ppo_beta
    staged = [f"--{stage}_{name}" for stage in ("sft", "ppo") if f"{stage}_{name}" in known]
    if name == "per_device_train_batch_size" and staged:
        return f" Use {' or '.join(staged)}. The second counts prompts, where TRL counts completions."
    ours = _BY_NAME.get(name) or _BY_NAME.get(unprefixed) or " or ".join(staged)
    if ours and all(flag in known for flag in re.findall(r"--(\w+)", ours)):
        return f" Use {ours}."
    if _ONLY_THEIRS.fullmatch(unprefixed):
        return " The recipe has no counterpart, so drop it. `from visp_trl import GRPOTrainer` takes all of TRL's."
    return ""
