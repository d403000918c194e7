"""ELMo: a forward and a backward LSTM language model, trained together (Peters et al., 2018)."""
