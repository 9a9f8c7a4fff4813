# Comments on ordinary photos, from nothing but the package: descriptions stand in for the pictures in training.
policy_model: HuggingFaceTB/SmolVLM-500M-Instruct
freeze_image_encoder: true
use_peft: true
lora_dropout: 0
written_set: scenes
prompt_parts: []
max_prompt_length: 64
max_new_tokens: 32
validation_posts: 8
skip_metrics: [meteor, sent_bert, incongruity, toxicity]

sft_num_train_epochs: 1
sft_per_device_train_batch_size: 4
sft_learning_rate: 8.0e-4
sft_save_steps: 25

# On these scenes, a second stage settles on one or two remarks.
ppo_max_steps: 0

# The reader alone would choose the same few safe remarks for every picture.
reward: [reader, freshness=0.8]
k: 16
temperature: 0.7
top_k: 40
withhold_toxic: true
