# Every stage on tiny random models, with no download. It checks an installation; its comments are noise.
text_model: tiny:bart
image_encoder: tiny:vit
vilt_tokenizer: tiny:bert
default_ocr_extractor: rapidocr
skip_metrics: [meteor, sent_bert, incongruity, toxicity]
max_new_tokens: 12
mixed_precision: "no"
k: 3

dip_text_model: tiny:bert
dip_image_model: tiny:vit
dip_max_steps: 6
dip_per_device_train_batch_size: 8
dip_logging_steps: 2

sft_max_steps: 6
sft_per_device_train_batch_size: 4
sft_learning_rate: 3.0e-3
sft_logging_steps: 2

ppo_max_steps: 4
ppo_per_device_train_batch_size: 4
ppo_learning_rate: 1.0e-3
ppo_k: 3
ppo_logging_steps: 1
