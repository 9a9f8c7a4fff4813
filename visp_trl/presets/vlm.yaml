# The `photos` recipe on real posts, with their targets and OCR text, and then GRPO. It is for two cores.
extends: photos
written_set: posts
prompt_parts: [ocr]
default_ocr_extractor: rapidocr
sft_num_train_epochs: 0.75
report_posts: 48

# Without `variety`, which compares the posts of a micro-batch, one remark takes over within a dozen steps.
reward: [reader, freshness=0.2, variety=1.5]
algorithm: grpo
ppo_max_steps: 56
ppo_per_device_train_batch_size: 4
ppo_k: 8
ppo_temperature: 0.8
ppo_learning_rate: 2.0e-4
ppo_warmup_steps: 1
ppo_kl_coef: 0.1
ppo_logging_steps: 2
ppo_save_steps: 4

ranker: [reader, freshness=0.6]
