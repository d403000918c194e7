# Skip-gram word vectors with word2vec's defaults; about a minute on two cores
extends: cbow-tiny
objective: {name: skipgram}
