"""N-grams and word2vec, which are fitted without a dense gradient. They share the trainer's data and run folders."""
