# Cases for recipes/ablations.py; docs/tuning.md has the command. Each is compared with the first of its part.
training:
  SFT alone: {ppo_max_steps: 0}
  DIP: &ppo
    ppo_max_steps: 20
    ppo_per_device_train_batch_size: 8
    ppo_temperature: 0.7
    ppo_learning_rate: 4.0e-5
    ppo_ramp: 0
    ppo_contrastive_weight: 0
  DIP's logit: {<<: *ppo, reward: ["dip_logit:runs/cpu/reward=0.2"]}
  the mix: &mix {<<: *ppo, reward: [runs/cpu/reward, coverage, length_fit=0.6, variety]}
  the mix and the ranking loss: {<<: *mix, ppo_ranking_weight: 2}
  the mix for 80 steps: &best {<<: *mix, ppo_max_steps: 80}
ranker:
  dip: {<<: *best, k: 16, ranker: runs/cpu/reward}
  relevance: {<<: *best, k: 16, ranker: relevance}
  image_relevance: {<<: *best, k: 16, ranker: image_relevance}
  sentiment_incongruity: {<<: *best, k: 16, ranker: sentiment_incongruity}
  consensus: {<<: *best, k: 16, ranker: consensus}
  cider_consensus: &mbr {<<: *best, k: 16, ranker: cider_consensus}
  cider_consensus toxicity=0.2: &shipped {<<: *mbr, ranker: [cider_consensus, toxicity=0.2]}
decoding:
  16 samples: *mbr
  32 samples: {<<: *mbr, k: 32}
  16 samples at temperature 0.5: {<<: *mbr, temperature: 0.5}
  16 short samples: {<<: *mbr, length: short}
  5 beams: {<<: *mbr, k: 5, decoding: beam}
  16 samples of SFT alone: {ppo_max_steps: 0, k: 16, ranker: cider_consensus}
length:
  short: {<<: *best, length: short}
  long: {<<: *best, length: long}
strength:
  mild: {<<: *best, strength: mild}
  strong: {<<: *best, strength: strong}
inputs:
  best: *shipped
  with captions and SigLIP: {<<: *shipped, prompt_parts: [ocr, caption], image_encoder: google/siglip-base-patch16-224}
