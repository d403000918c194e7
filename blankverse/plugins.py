"""The plug-ins that ship with blankverse, by import path.

The core reads these tables as it reads other packages' entry points, and so never imports or names a plug-in itself.
"""

from typing import NamedTuple


class StackPlugin(NamedTuple):
    """The import paths that implement a `model.stack` that is not a Transformer."""

    config: str
    """A subclass of `ModelConfig`. Its module must not import JAX."""
    generator: str
    """Called with a `TrainedModel` and a dtype, it returns a text generator."""
    exporter: str
    """Called with a `PretrainedModel`, a folder and `overwrite`, it returns an `ExportResult`."""
    backbone: str | None = None
    """A module with `hidden_states`, `flops` and `make_layer_mix`, which probing and fine-tuning need."""


STACKS = {
    "window": StackPlugin(
        config="blankverse.baselines.model_configs:NplmConfig",
        generator="blankverse.baselines.uncached:make_network_generator",
        exporter="blankverse.baselines.export:export",
    ),
    "lstm": StackPlugin(
        config="blankverse.baselines.model_configs:ElmoConfig",
        generator="blankverse.baselines.uncached:make_network_generator",
        exporter="blankverse.baselines.export:export",
        backbone="blankverse.baselines.elmo.lstm:BiLstm",
    ),
}

OBJECTIVES = {
    "nplm": "blankverse.baselines.nplm.host:NplmHost",
    "elmo": "blankverse.baselines.elmo.host:ElmoHost",
}
"""Objectives that read a token store."""

TASKS = {
    "classify": "blankverse.finetuning.classify:ClassifyHost",
    "regress": "blankverse.finetuning.classify:RegressHost",
    "tag": "blankverse.finetuning.tag:TagHost",
    "qa": "blankverse.finetuning.qa:QaHost",
    "text2text": "blankverse.finetuning.text2text:Text2TextHost",
}
"""Objectives that read labelled examples, with a loader of their own."""

FAMILY_BUILDERS = ("blankverse.finetuning.families:build_task_families",)
"""Functions that take the pretraining Hugging Face families and return further ones, with other heads."""

FINETUNED_ARCHITECTURES = ("Classification", "QuestionAnswering", "MultipleChoice")
"""Parts of a Hugging Face class's name which show that its head is not for pretraining."""

STANDALONE = {
    "ngram": "blankverse.baselines.settings:NgramSettings",
    "cbow": "blankverse.baselines.settings:CbowSettings",
    "skipgram": "blankverse.baselines.settings:SkipgramSettings",
}
"""The settings of models that use run folders and token stores, but have a training loop of their own."""

DOWNSTREAM_TASKS = "blankverse.evaluation.downstream:prepare_task"
"""The function that turns an entry of the `downstream` section into an evaluation of a model in training."""
