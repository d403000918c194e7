"""The three backbones. Each maps tokens to hidden states, and knows nothing of objectives."""

from flax import nnx

from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.masks import Mask
from blankverse.models.block import AttentionInputs
from blankverse.models.context import Context
from blankverse.models.embeddings import Embeddings, Tokens
from blankverse.models.layers import Hidden
from blankverse.models.stack import Stack
from blankverse.models.xlnet import XLNetStack, query_embedding


def encoder_stack(config: ModelConfig) -> Stack:
    """Build a bidirectional stack of `config.layers` blocks."""
    stack_class = XLNetStack if config.positions == "transformer-xl" else Stack
    return stack_class(config, config.layers, causal=False)


class Encoder(nnx.Module):
    """Embeddings and a bidirectional stack.

    Args:
        config: The run's `model` settings.
        vocab_size: The number of token embeddings.
    """

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.encoder = encoder_stack(config)
        self.query = query_embedding(config) if isinstance(self.encoder, XLNetStack) else None

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        """Return the final hidden states, of shape [batch, length, width]."""
        return self.encoder(self.embeddings(tokens, context), tokens, context)

    def hidden_states(self, tokens: Tokens, context: Context) -> list[Hidden]:
        """Return the first block's input and every block's output."""
        return self.encoder.hidden_states(self.embeddings(tokens, context), tokens, context)


class Decoder(nnx.Module):
    """Embeddings and a causal stack. With `Tokens.in_prefix`, it is a prefix decoder.

    Args:
        config: The run's `model` settings.
        vocab_size: The number of token embeddings.
    """

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.decoder = Stack(config, config.layers, causal=True)

    @property
    def target_embeddings(self) -> Embeddings:
        return self.embeddings

    def __call__(self, tokens: Tokens, context: Context) -> Hidden:
        """Return the final hidden states, of shape [batch, length, width]."""
        return self.decoder(self.embeddings(tokens, context), tokens, context)

    def hidden_states(self, tokens: Tokens, context: Context) -> list[Hidden]:
        """Return the first block's input and every block's output."""
        return self.decoder.hidden_states(self.embeddings(tokens, context), tokens, context)


class EncoderDecoder(nnx.Module):
    """Embeddings, a bidirectional stack, and a causal stack with cross-attention.

    Segment n of a target row attends to segment n of the source row.

    Args:
        config: The run's `model` settings.
        vocab_size: The number of token embeddings.
    """

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        self.embeddings = Embeddings(config, vocab_size)
        self.decoder_embeddings = Embeddings(config, vocab_size) if config.separate_embeddings else None
        self.encoder = Stack(config, config.layers, causal=False)
        self.decoder = Stack(config, config.num_decoder_layers, causal=True, cross_attention=True)

    @property
    def target_embeddings(self) -> Embeddings:
        """The embeddings that the decoder reads, and that a tied head uses."""
        return self.decoder_embeddings or self.embeddings

    def __call__(self, source: Tokens, target: Tokens, context: Context) -> Hidden:
        """Return the decoder's final hidden states, of shape [batch, target length, width]."""
        encoding, decoding = context.within("encoder"), context.within("decoder")
        memory = self.encoder(self.embeddings(source, encoding), source, encoding)
        cross = AttentionInputs(Mask("full", target.segments, source.segments), memory=memory)
        return self.decoder(self.target_embeddings(target, decoding), target, decoding, cross)
