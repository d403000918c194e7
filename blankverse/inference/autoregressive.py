"""Autoregressive generation with a decoder, a prefix decoder or an encoder-decoder."""

import logging
from collections.abc import Sequence

import numpy as np

from blankverse.checkpoint.trained import TrainedModel
from blankverse.data_pipeline.fim import Fim, FimSettings
from blankverse.data_pipeline.tokenizers.tokenizer import FIM_ROLES, SENTINEL, Ids
from blankverse.errors import UserError
from blankverse.inference.decode_loop import DecodeLoop
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.request import Generation, GenerationProgress, OnProgress, Precision, Request
from blankverse.inference.text import Completion, PromptFormat
from blankverse.inference.token_sampler import TokenSampler
from blankverse.objectives.host_half import Infilling
from blankverse.objectives.protocols import Drafter

logger = logging.getLogger(__name__)

_GREEDY_BATCH_SIZE = 32


class AutoregressiveGenerator(TransformerGenerator):
    def __init__(self, trained: TrainedModel, dtype: Precision) -> None:
        super().__init__(trained, dtype)
        self._has_encoder = self.objective.config.model.stack == "encoder-decoder"
        self.pretrained.check_standard()
        self._format = PromptFormat(self.pretrained)
        self._loop = DecodeLoop(self.device_model, is_prefix_decoder=self.pretrained.is_prefix_decoder)

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        self._check(prompts, request)
        codec, ends = self.codec, self._end_tokens()
        fills_spans = [bool(codec.find_sentinels(prompt)) for prompt in prompts]
        gaps = [self._format.gap[:0] if fills or suffixes else self._format.gap for fills in fills_spans]
        if suffixes is None:
            parsed = zip(map(codec.encode_prompt, prompts), fills_spans, strict=True)
            rows = [self._format.frame(ids, has_sentinels=fills) for ids, fills in parsed]
        else:
            rows, ends = self._fim_prompts(prompts, suffixes, ends)
        sources, rows = self._split_inputs(rows)
        rows = [
            np.append(row if len(row) else self._start_token("bos"), gap) for row, gap in zip(rows, gaps, strict=True)
        ]
        for source in sources or ():
            self.check_fits(len(source))
        limits = [self.new_token_limit(len(row), request) for row in rows]
        # A continuation that stands for a sentinel ends at the next one.
        sentinels = {index for text, index in codec.tokenizer.special.items() if SENTINEL.fullmatch(text)}
        completions = []
        for prompt, gap, limit in zip(prompts, gaps, limits, strict=True):
            row_ends = ends | sentinels if len(gap) else ends
            continues = bool(prompt) and self._format.answer_continues
            completions.append(Completion(codec, row_ends, request.stop, limit, continues=continues))
        passes, drafted, accepted = np.zeros((3, len(rows)), int)
        max_tokens, sampler = max(count for count, _ in limits), TokenSampler.from_request(request)
        forced = list(map(len, gaps))
        for tokens, counts in self._loop.rounds(
            rows, sources, max_tokens, sampler, request.seed, drafts=request.speculative, forced=forced
        ):
            for row in [row for row, completion in enumerate(completions) if completion.finish is None]:
                completions[row].add(tokens[row, : counts[row]].tolist())
                passes[row] += 1
                drafted[row] += tokens.shape[1] - 1
                accepted[row] += counts[row] - 1
                if on_progress is not None:
                    text, _ = self._text(prompts[row], completions[row])
                    on_progress(GenerationProgress(row, text, is_draft=fills_spans[row]))
            if all(completion.finish for completion in completions):
                break
        results = []
        for row, completion in enumerate(completions):
            text, fills = self._text(prompts[row], completion)
            blanks = codec.find_sentinels(prompts[row])
            if len(fills or ()) < len(blanks):
                logger.warning(f"the model filled {len(fills or ())} of the prompt's {len(blanks)} sentinel(s)")
            counted = int(passes[row]), fills, int(drafted[row]), int(accepted[row])
            results.append(Generation(text, completion.ids, completion.finish or "length", *counted))
        return results

    def generate_greedy(self, prompts: Sequence[Ids], max_new_tokens: int) -> list[str]:
        """Return the greedy completion of each of many prompts, which are already encoded and framed."""
        order, answers = np.argsort(list(map(len, prompts))), [""] * len(prompts)
        ends = self._end_tokens()
        for first in range(0, len(order), _GREEDY_BATCH_SIZE):
            chosen = np.resize(order[first : first + _GREEDY_BATCH_SIZE], _GREEDY_BATCH_SIZE).tolist()
            sources, rows = self._split_inputs([prompts[index] for index in chosen])
            completions = [Completion(self.codec, ends, (), (max_new_tokens, "length"), continues=False) for _ in rows]
            for tokens, _ in self._loop.rounds(rows, sources, max_new_tokens, TokenSampler(), 0, drafts=False):
                for completion, row_tokens in zip(completions, tokens.tolist(), strict=True):
                    completion.add(row_tokens)
                if all(completion.finish for completion in completions):
                    break
            for index, completion in zip(chosen, completions, strict=True):
                answers[index] = completion.text
        return answers

    def _check(self, prompts: Sequence[str], request: Request) -> None:
        request.refuse("sampler", "steps", "block_length", since=f"{self.name} is not a diffusion model")
        if any(map(self.codec.find_sentinels, prompts)):
            request.refuse("stop", since="the prompt has sentinels to fill")
        abstract_model = self.device_model.abstract_model
        # An export may have been stripped of the heads' weights.
        has_all_weights = self.device_model.params.keys() >= abstract_model.param_specs.keys()
        if request.speculative and not (isinstance(abstract_model.module, Drafter) and has_all_weights):
            raise UserError(
                f"--speculative drafts from extra heads, and {self.name} has none. Leave it out, or train some with "
                "objective.name=mtp, which can start from a decoder in model.init_from."
            )

    def _text(self, prompt: str, completion: Completion) -> tuple[str, list[str] | None]:
        """Return the prompt with its sentinels filled, and the fills. If there are none, return the generated text."""
        blanks = self.codec.find_sentinels(prompt)
        spans = self.codec.sentinel_fills(completion.ids) if blanks else {}
        fills = [spans[text].strip() for text in blanks if text in spans]
        return (self.codec.fill_sentinels(prompt, spans), fills) if fills else (completion.text, None)

    def _split_inputs(self, rows: list[Ids]) -> tuple[list[Ids] | None, list[Ids]]:
        """Return the encoder's inputs, if there is an encoder, and the decoder's."""
        if not self._has_encoder:
            return None, rows
        return rows, [self._start_token(self.codec.tokenizer.decoder_start)] * len(rows)

    def _start_token(self, role: str) -> Ids:
        if (index := self.codec.tokenizer.find(role)) is None:
            raise UserError(f"{self.name} has no {role} token to begin with. Give a prompt, and check its tokenizer.")
        return np.array([index], np.int32)

    def _end_tokens(self) -> set[int]:
        tokenizer = self.codec.tokenizer
        listed = tokenizer.settings.get("stop_token_ids", ())
        return {index for index in (*listed, tokenizer.find("eos")) if index is not None}

    def _fim_prompts(
        self, prompts: Sequence[str], suffixes: Sequence[str], ends: set[int]
    ) -> tuple[list[Ids], set[int]]:
        """Return the fill-in-the-middle prompts, and `ends` with the FIM sentinels added."""
        if self._has_encoder:
            raise UserError(
                f"--suffix needs a decoder, and {self.name} is an encoder-decoder. Put <extra_id_0> in the prompt."
            )
        infilling = self.objective.host_class.infilling(self.objective.settings)
        if self.pretrained.store_fim:
            infilling = Infilling(FimSettings(**self.pretrained.store_fim), is_trained=True)
        # Some tokenizers have the sentinels, but not as special tokens.
        tokenizer = self.codec.tokenizer.with_special(FIM_ROLES[:3])
        if len(tokenizer) > len(self.codec.tokenizer):
            raise UserError(
                f"--suffix needs FIM tokens, and {self.name} has none. Leave it out, or train with objective.name=fim, "
                "which can start from a decoder in model.init_from."
            )
        if self.is_run and not infilling.is_trained:
            logger.warning("%s can infill only if its token store or its model.init_from taught it to", self.name)
        fim = Fim(infilling.layout, tokenizer)
        start = [] if tokenizer.find("bos") is None else [self._start_token("bos")]
        rows = [np.concatenate([*start, fim.prompt(*pair)]) for pair in zip(prompts, suffixes, strict=True)]
        return rows, ends | {index for role in FIM_ROLES if (index := tokenizer.find(role)) is not None}
