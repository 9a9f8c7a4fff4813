"""TRL's penalty for repeated token trigrams, from 0 down to -1."""

from trl.rewards import get_repetition_penalty_reward

reward = get_repetition_penalty_reward(ngram_size=3, max_penalty=-1.0)
