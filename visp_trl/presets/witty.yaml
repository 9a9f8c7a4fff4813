# Jokes on ordinary photos: one model describes the photo, and a larger one chooses a bundled joke for that caption.
extends: photos
policy_model: HuggingFaceTB/SmolLM2-1.7B-Instruct
written_set: witty
prompt_parts: [caption]
caption_extractor: "smolvlm:HuggingFaceTB/SmolVLM-500M-Instruct?prompt=Write a long, detailed caption for this photo."
max_prompt_length: 320
max_new_tokens: 40
report_posts: 16

lora_top_layers: 12
lora_r: 4
lora_alpha: 16
lora_export: adapter

sft_per_device_train_batch_size: 3
sft_learning_rate: 1.0e-3

reward: [reader]
algorithm: grpo
ppo_max_steps: 32
ppo_per_device_train_batch_size: 2
ppo_gradient_accumulation_steps: 2
ppo_k: 8
ppo_temperature: 0.8
ppo_learning_rate: 2.0e-4
ppo_warmup_steps: 1
# The ranker needs samples that differ. With no penalty and a higher rate, they were alike by step 10.
ppo_kl_coef: 0.1
ppo_logging_steps: 2
ppo_save_steps: 4

# GRPO has learnt what the reader can tell, so alone it chooses no better than chance among the samples.
ranker: [reader, cider_consensus]
k: 8
temperature: 0.6
