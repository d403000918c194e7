"""The plug-ins that ship with blankverse, by import path.

The core reads these tables as it reads other packages' entry points, and so never imports or names a plug-in itself.
"""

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

STANDALONE = {
    "ngram": "blankverse.baselines.settings:NgramSettings",
    "cbow": "blankverse.baselines.settings:CbowSettings",
    "skipgram": "blankverse.baselines.settings:SkipgramSettings",
}
"""The settings of models that use run folders and token stores, but have a training loop of their own."""
