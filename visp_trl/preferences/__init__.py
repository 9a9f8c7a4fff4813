"""What a reward is learnt from: comments that someone compared or rated."""
