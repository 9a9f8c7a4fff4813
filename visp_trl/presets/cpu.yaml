# Real data on two cores, in about an hour. Both image towers are frozen, and their outputs cached.
# A ViLT started from ViT-B/32 stands in for the paper's pretrained ViLT.
image_encoder: google/vit-base-patch32-224-in21k
freeze_image_encoder: true
default_ocr_extractor: rapidocr
skip_metrics: [incongruity, toxicity]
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

sft_num_train_epochs: 1.5
sft_warmup_steps: 20

# A short stage, so λ_ppo ramps up early, and the other two losses are turned down to let the reward lead.
ppo_max_steps: 30
ppo_num_passes: 1
ppo_learning_rate: 3.0e-5
ppo_warmup_steps: 3
ppo_ramp: 0.2
ppo_kl_coef: 0.02
ppo_ce_weight: 0.1
ppo_contrastive_weight: 0.01
ppo_logging_steps: 2
ppo_save_steps: 15
