"""TRL's length penalty: 0 up to 24 tokens, falling to -1 at 40."""

from trl.rewards import get_soft_overlong_punishment

reward = get_soft_overlong_punishment(max_completion_len=40, soft_punish_cache=16)
