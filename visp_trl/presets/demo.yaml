# First contact: the embedded synthetic set and real pretrained models, in minutes on a laptop.
# To be small and quick, a frozen ViLT started from ViT-B/32 stands in for the paper's pretrained ViLT.
image_encoder: google/vit-base-patch32-224-in21k
freeze_image_encoder: true
default_ocr_extractor: rapidocr
skip_metrics: [meteor, incongruity, toxicity]
max_new_tokens: 32
top_k: 20

dip_freeze_image_tower: true
dip_num_train_epochs: 4
dip_learning_rate: 5.0e-5
dip_head_learning_rate: 2.0e-4

sft_num_train_epochs: 6
sft_per_device_train_batch_size: 8
sft_warmup_steps: 0.1

ppo_max_steps: 24
ppo_per_device_train_batch_size: 8
ppo_learning_rate: 2.0e-5
ppo_ramp: 0.2
ppo_ce_weight: 0.2
ppo_contrastive_weight: 0.02
ppo_logging_steps: 2
