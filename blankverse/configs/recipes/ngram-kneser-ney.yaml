# KenLM's model: 5-grams with modified Kneser-Ney smoothing, of text with one sentence per line and spaces between words
objective: {name: ngram, order: 5}
data: {kind: words, vocab_size: 10000000, split: line}
