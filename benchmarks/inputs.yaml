# Cases for recipes/ablations.py; docs/tuning.md has the command. Each is compared with the first.
inputs:
  plain: {}
  captions: {prompt_parts: [ocr, caption]}
  SigLIP: {image_encoder: google/siglip-base-patch16-224}
  Flan-T5-small: {text_model: google/flan-t5-small, sft_learning_rate: 5.0e-4}
