extends: vlm
policy_model: HuggingFaceTB/SmolVLM-256M-Instruct
prompt_template: Write alt text for this photo in one short sentence.
# SigLIP pays for words that fit this photo, and style.py for the form. Neither is enough alone.
reward: [image_relevance=8, examples/alt_text/style.py]
max_new_tokens: 28
decoding: greedy
ppo_max_steps: 16
ppo_learning_rate: 3.0e-4
ppo_per_device_train_batch_size: 2
ppo_gradient_accumulation_steps: 2
ppo_warmup_steps: 3
ppo_kl_coef: 0.04
ppo_temperature: 0.9
report_posts: null
withhold_toxic: false
