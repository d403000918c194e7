"""Generating with a decoder, a prefix decoder or an encoder-decoder."""

import logging
from collections.abc import Sequence

import numpy as np

from blankverse.data_pipeline.fim import Fim, FimSettings
from blankverse.data_pipeline.tokenizers.tokenizer import FIM_ROLES, SENTINEL, Ids
from blankverse.errors import UserError
from blankverse.inference.decode_loop import DecodeLoop
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.request import Generation, GenerationProgress, OnProgress, Request
from blankverse.inference.text import Completion, PromptFormat
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.weights import top_module
from blankverse.objectives.host_half import Infilling

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 32


class AutoregressiveGenerator(TransformerGenerator):
    def prepare(self) -> None:
        self._is_paired = self.objective.config.model.stack == "encoder-decoder"
        self.source.check_standard()
        self._format = PromptFormat(self.source)
        self._decoder = DecodeLoop(self.placed, reads_both_ways=self.source.is_prefix_decoder)

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        self._check(prompts, request)
        texts, ends = self.texts, self._end_tokens()
        fills_spans = [bool(texts.sentinels_in(prompt)) for prompt in prompts]
        gaps = [self._format.gap[: 0 if fills or suffixes else None] for fills in fills_spans]
        if suffixes is None:
            parsed = zip(map(texts.parsed, prompts), fills_spans, strict=True)
            rows = [self._format.frame(ids, has_sentinels=fills) for ids, fills in parsed]
        else:
            rows, ends = self._infilling(prompts, suffixes, ends)
        sources, rows = (rows, [self._only("pad")] * len(rows)) if self._is_paired else (None, rows)
        rows = [np.append(row if len(row) else self._only("bos"), gap) for row, gap in zip(rows, gaps, strict=True)]
        for source in sources or ():
            self.check_fits(len(source))
        limits = [self.limit(len(row), request) for row in rows]
        # A continuation that stands for a sentinel ends at the next one.
        sentinels = {index for text, index in texts.tokenizer.special.items() if SENTINEL.fullmatch(text)}
        completions = [
            Completion(
                texts,
                ends | sentinels if len(gap) else ends,
                request.stop,
                limit,
                continues=bool(prompt) and self._format.answer_continues,
            )
            for prompt, gap, limit in zip(prompts, gaps, limits, strict=True)
        ]

        passes, drafted, accepted = np.zeros((3, len(rows)), int)
        most, sampling = max(count for count, _ in limits), TokenSampler.from_request(request)
        for tokens, counts in self._decoder.rounds(
            rows, sources, most, sampling, request.seed, drafts=request.speculative, forced=list(map(len, gaps))
        ):
            for row in [row for row, one in enumerate(completions) if one.finish is None]:
                completions[row].add(tokens[row, : counts[row]].tolist())
                passes[row] += 1
                drafted[row] += tokens.shape[1] - 1
                accepted[row] += counts[row] - 1
                if on_progress is not None:
                    on_progress(
                        GenerationProgress(row, self._text(prompts[row], completions[row])[0], fills_spans[row])
                    )
            if all(one.finish for one in completions):
                break
        results = []
        for row, one in enumerate(completions):
            (text, fills), blanks = self._text(prompts[row], one), texts.sentinels_in(prompts[row])
            if len(fills or ()) < len(blanks):
                logger.warning(f"the model filled {len(fills or ())} of the prompt's {len(blanks)} sentinel(s)")
            counted = int(passes[row]), fills, int(drafted[row]), int(accepted[row])
            results.append(Generation(text, one.ids, one.finish or "length", *counted))
        return results

    def generate_greedy(self, prompts: Sequence[Ids], most: int) -> list[str]:
        """The likeliest answer to each of many prompts that are already framed."""
        order, answers = np.argsort(list(map(len, prompts))), [""] * len(prompts)
        for first in range(0, len(order), _ROWS_AT_A_TIME):
            chosen = np.resize(order[first : first + _ROWS_AT_A_TIME], _ROWS_AT_A_TIME).tolist()
            rows = [prompts[at] for at in chosen]
            sources, rows = (rows, [self._only("pad")] * len(rows)) if self._is_paired else (None, rows)
            completions = [
                Completion(self.texts, self._end_tokens(), (), (most, "length"), continues=False) for _ in rows
            ]
            for tokens, _ in self._decoder.rounds(rows, sources, most, TokenSampler(), 0, drafts=False):
                for completion, own in zip(completions, tokens.tolist(), strict=True):
                    completion.add(own)
                if all(one.finish for one in completions):
                    break
            for at, completion in zip(chosen, completions, strict=True):
                answers[at] = completion.text
        return answers

    def _check(self, prompts: Sequence[str], request: Request) -> None:
        request.refuse("sampler", "steps", "block_length", since=f"{self.name} is no diffusion model")
        if any(map(self.texts.sentinels_in, prompts)):
            request.refuse("stop", since="the prompt has sentinels to fill")
        if request.speculative and not any(top_module(name) == "extra_heads" for name in self.placed.params):
            raise UserError(
                f"--speculative drafts from extra heads, and {self.name} has none. Leave it out, or train some with "
                "objective.name=mtp, which can start from a decoder in model.init_from."
            )

    def _text(self, prompt: str, completion: Completion) -> tuple[str, list[str] | None]:
        """The prompt with its sentinels filled, if the model has answered any. Otherwise what it has written."""
        blanks = self.texts.sentinels_in(prompt)
        spans = self.texts.sentinel_fills(completion.ids) if blanks else {}
        fills = [spans[text].strip() for text in blanks if text in spans]
        return (self.texts.with_sentinels_filled(prompt, spans), fills) if fills else (completion.text, None)

    def _only(self, role: str) -> Ids:
        if (index := self.texts.tokenizer.find(role)) is None:
            raise UserError(f"{self.name} has no {role} token to begin with. Give a prompt, and check its tokenizer.")
        return np.array([index], np.int32)

    def _end_tokens(self) -> set[int]:
        tokenizer = self.texts.tokenizer
        listed = tokenizer.settings.get("stop_token_ids", ())
        return {index for index in (*listed, tokenizer.find("eos")) if index is not None}

    def _infilling(self, prompts: Sequence[str], suffixes: Sequence[str], ends: set[int]) -> tuple[list[Ids], set[int]]:
        if self._is_paired:
            raise UserError(
                f"--suffix is not for an encoder-decoder such as {self.name}. Put <extra_id_0> in the prompt."
            )
        # Some tokenizers have the sentinels without calling them special.
        own, infilling = self.texts.tokenizer, self.objective.host_class.infilling(self.objective.settings)
        if self.source.store_fim:
            infilling = Infilling(FimSettings(**self.source.store_fim), is_trained=True)
        tokenizer = own.with_special(FIM_ROLES[:3])
        if len(tokenizer) > len(own):
            raise UserError(
                f"--suffix needs FIM tokens, and {self.name} has none. Leave it out, or train with objective.name=fim, "
                "which can start from a decoder in model.init_from."
            )
        if self.is_run and not infilling.is_trained:
            logger.warning("%s can infill only if it learnt to from its token store or its model.init_from", self.name)
        fim = Fim(infilling.layout, tokenizer)
        start = [] if tokenizer.find("bos") is None else [self._only("bos")]
        rows = [np.concatenate([*start, fim.prompt(*pair)]) for pair in zip(prompts, suffixes, strict=True)]
        return rows, ends | {index for role in FIM_ROLES if (index := tokenizer.find(role)) is not None}
