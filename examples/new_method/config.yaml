extends: cpu
reward: [coverage, variety, sentiment_incongruity]
sft_max_steps: 40
sft_warmup_steps: 5
ppo_max_steps: 20
ppo_save_steps: 20
ppo_per_device_train_batch_size: 8
ppo_k: 4
k: 1
temperature: 0.7
validation_posts: 16
incongruity_model: google/siglip-base-patch16-224
skip_metrics: [meteor, sent_bert, toxicity]
