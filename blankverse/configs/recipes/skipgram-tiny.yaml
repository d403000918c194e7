# Skip-gram word vectors from 13M words, or for objective.epochs if that is set
extends: cbow-tiny
objective: {name: skipgram}
