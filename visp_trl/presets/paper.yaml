# The paper's models and settings, for one 40 GB GPU. All three losses train in one stage, so there is no SFT.
text_model: facebook/bart-base
image_encoder: dandelin/vilt-b32-mlm
fusion: cls
prompt_parts: [ocr]
max_prompt_length: 256
max_new_tokens: 256
ce_reduction: sum
k: 5

dip_num_train_epochs: 20
dip_per_device_train_batch_size: 16
dip_learning_rate: 2.0e-5
dip_head_learning_rate: 5.0e-5
dip_save_steps: 1000

sft_num_train_epochs: 0

ppo_num_train_epochs: 20
ppo_per_device_train_batch_size: 16
ppo_learning_rate: 1.0e-4
ppo_warmup_steps: 100
ppo_k: 5
ppo_best_only: true
ppo_contrastive_weight: 0.5
ppo_contrastive_temperature: 0.07

# The paper leaves these open.
ppo_num_passes: 1
ppo_estimator: gae
ppo_kl_coef: 0.05
ppo_reference_momentum: 0.999
ppo_clip_range: 0.2
ppo_ramp: 1.0
