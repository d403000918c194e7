"""Runs that differ only in their files, length or logging have the same steps, and tracing is most of a tiny run."""

from typing import ClassVar

from flax import nnx

from blankverse.trainer.step import StepFunctions

HOST_ONLY = {"train": {"steps"}, "optimizer": {"learning_rate", "schedule", "warmup"}}


def of_the_first(name):
    return property(lambda self: getattr(self._first, name))


class SharedSteps(StepFunctions):
    """Takes its programs from the first steps in `built` that are like it."""

    built: ClassVar[list] = []

    def __init__(self, config, model, fields, mesh, attention=None):
        super().__init__(config, model, fields, mesh, attention)
        settings = config.model_dump(include={"model", "train", "optimizer"}, exclude=HOST_ONLY)
        del settings["model"]["init_from"]
        likeness = (settings, len(config.data.sources or ()), dict(fields), mesh, nnx.graphdef(model))
        likeness += (type(self.attention), self.attention.backends, self.attention.tuned)
        self._first = next((steps for other, steps in self.built if other == likeness), None)
        if self._first is None:
            self._first = StepFunctions(config, model, fields, mesh, attention)
            self.built.append((likeness, self._first))
        self.attention = self._first.attention

    initialize = of_the_first("initialize")
    lowered_update = of_the_first("lowered_update")
    update = of_the_first("update")
    lowered_evaluate = of_the_first("lowered_evaluate")
    evaluate = of_the_first("evaluate")
