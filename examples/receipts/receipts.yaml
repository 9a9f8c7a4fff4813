policy_model: HuggingFaceTB/SmolVLM-256M-Instruct
prompt_template: 'What are the date and the total of this receipt? Answer in JSON: {{"date": string, "total": string}}'
completion_template: '{{"date": {date:json}, "total": {total:json}}}'
reward:
  - examples/receipts/rewards.py:fields_right
  - examples/receipts/rewards.py:valid_json=0.5
  - examples/receipts/rewards.py:likeness
max_image_tokens: 320  # three or five tiles: at one, the print is too small to read
freeze_image_encoder: true
use_peft: true
lora_dropout: 0
decoding: greedy
max_new_tokens: 40
sft_num_train_epochs: 2
sft_per_device_train_batch_size: 4
sft_learning_rate: 5.0e-4
algorithm: grpo
ppo_k: 16
ppo_max_steps: 40
ppo_per_device_train_batch_size: 2
ppo_learning_rate: 5.0e-5
ppo_kl_coef: 0
