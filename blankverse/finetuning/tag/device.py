"""An encoder-decoder tags with its encoder alone, as transformers' T5 does."""

from blankverse.configs.model import ModelConfig
from blankverse.finetuning.device import TaskDevice
from blankverse.finetuning.tag.host import TagSettings


class TagDevice(TaskDevice):
    task = "token-classification"
    term = "tag"

    def __init__(self, settings: TagSettings, model: ModelConfig, vocab_size: int) -> None:
        self.labels = settings.labels or ()
        self.build(model, vocab_size, len(self.labels), model.stack.removesuffix("-decoder"))
