# The paper's architecture with tuned settings, for two cores. docs/tuning.md gives the reason for each.
image_encoder: google/vit-base-patch32-224-in21k
freeze_image_encoder: true
default_ocr_extractor: rapidocr
skip_metrics: [incongruity]
max_prompt_length: 96
max_new_tokens: 48

# Six layers stand in for the twelve of DIP's BERT, at half the cost.
dip_text_model: distilbert/distilbert-base-uncased
dip_freeze_image_tower: true
dip_num_train_epochs: 1
dip_per_device_train_batch_size: 32
dip_learning_rate: 5.0e-5
dip_head_learning_rate: 2.0e-4
dip_warmup_steps: 40
# MMSD2.0's training split has more sarcasm than its others, so the raw detector sees too much of it.
dip_calibrate: true

controls: [length, strength]
sft_num_train_epochs: 2
sft_warmup_steps: 20

# DIP alone is easy to fool, so the other three hold a comment to its target, its length and its own words.
reward: [dip, coverage, length_fit=0.6, variety]
ppo_max_steps: 80
ppo_per_device_train_batch_size: 8
ppo_num_passes: 1
ppo_temperature: 0.7
ppo_learning_rate: 4.0e-5
ppo_warmup_steps: 3
ppo_ramp: 0
ppo_kl_coef: 0.02
ppo_ce_weight: 0.1
ppo_contrastive_weight: 0
ppo_logging_steps: 2
ppo_save_steps: 15

# Minimum Bayes risk: the comment most like the others wins, unless it is toxic.
k: 16
temperature: 0.7
ranker: [cider_consensus, toxicity=0.2]
withhold_toxic: true
