# Cases for recipes/ablations.py; docs/results.md has the command. Each is compared with the first of its part.
ranker:
  dip: &pool {k: 16, temperature: 0.7, length: medium}
  relevance: {<<: *pool, ranker: relevance}
  consensus: {<<: *pool, ranker: consensus}
  sentiment_incongruity: {<<: *pool, ranker: sentiment_incongruity}
  variety: {<<: *pool, ranker: variety}
  dip relevance: {<<: *pool, ranker: [runs/dip, relevance]}
  dip consensus=10: {<<: *pool, ranker: [runs/dip, consensus=10]}
length:
  short: {length: short}
  long: {length: long}
strength:
  mild: {strength: mild}
  strong: {strength: strong}
