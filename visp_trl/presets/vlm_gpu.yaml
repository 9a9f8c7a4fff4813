# The `vlm` recipe on the 2.2B SmolVLM, for one 24 GB card. It has not been run.
extends: vlm
policy_model: HuggingFaceTB/SmolVLM-Instruct
gradient_checkpointing: true
max_prompt_length: 192
validation_posts: null
report_posts: null

sft_num_train_epochs: 2
sft_learning_rate: 4.0e-4
sft_save_steps: 200

ppo_max_steps: 100
ppo_per_device_train_batch_size: 8
ppo_learning_rate: 1.0e-4
ppo_warmup_steps: 5
ppo_save_steps: 50
