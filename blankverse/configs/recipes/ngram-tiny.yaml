# Word trigrams with modified Kneser-Ney smoothing; a few seconds
objective: {name: ngram, order: 3}
data: {built_in_corpus: true, kind: words-and-marks, min_count: 2, vocab_size: 1000000, split: line}
