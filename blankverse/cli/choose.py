"""`blankverse choose`."""

from typing import Annotated

import typer

from blankverse.cli.arguments import AsJson, Data, Model, Overrides, Step, without_overrides
from blankverse.cli.reporting import logged, print_figures, print_json
from blankverse.errors import UserError, refuse_flags
from blankverse.storage.files import check_writable, to_path


def choose(
    model: Model,
    data: Data,
    rest: Overrides = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The prompt, with fields in braces. Default: a usual field.")
    ] = None,
    choice: Annotated[
        list[str] | None,
        typer.Option(metavar="[LABEL=]TEXT", help="One for each label, in order. Default: each record's `choices`."),
    ] = None,
    shots: Annotated[int, typer.Option(min=0, metavar="N", help="Solved examples before each question.")] = 0,
    shots_from: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Default: the other questions.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the draw of those examples.")] = 0,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Write each answer and its scores.")] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Answer multiple-choice questions by likelihood, with no training.

    Example: blankverse choose runs/gpt --data dev.tsv --template '{sentence} It was' --choice bad --choice good
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.evaluation import choices
    from blankverse.finetuning.predictions import PREDICTIONS_SIGNATURE

    more, overrides = without_overrides(rest)
    if not shots:
        refuse_flags("there are no --shots", shots_from=shots_from)
    if more and shots_from:
        raise UserError(f"{more[0]} could belong to --data or to --shots-from. Quote each glob, or repeat the flag.")
    files, wording = [*data, *more], choices.Wording(template, choice or ())
    if predictions is not None:
        check_writable(to_path(predictions), "--predictions", PREDICTIONS_SIGNATURE, [*files, *(shots_from or ())])

    def answered(source: PretrainedModel) -> dict[str, float]:
        judged = choices.choose(source, files, overrides, wording, shots=shots, shots_from=shots_from or (), seed=seed)
        if predictions is not None:
            judged.write_predictions(to_path(predictions))
        return judged.figures

    with logged(as_json):
        print_figures(figures := with_model(model, step, answered))
    if as_json:
        print_json(figures)
