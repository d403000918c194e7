# Skip-gram word vectors from 13M words, or from as many passes as objective.epochs says
extends: cbow-tiny
objective: {name: skipgram}
