losses:
  the paper's: {alignment_weight: 0}
  with alignment: {alignment_weight: 0.5}
