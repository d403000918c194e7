"""Generating with an encoder: filling a prompt's masks, or diffusing a stretch of masks after it."""

from collections.abc import Iterator, Sequence

import numpy as np

from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.inference.device_model import rows_to_tokens
from blankverse.inference.diffusion_samplers import DENOISERS, Proposer, plan, unmask
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.request import FinishReason, Generation, GenerationProgress, OnProgress, Request
from blankverse.inference.text import Completion
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.embeddings import Tokens
from blankverse.models.weights import padded_vocab
from blankverse.objectives.protocols import PromptedDiffusion, get_parts

_SHOWN_MASK = "░"
_DENOISING_STEPS = 200


class MaskFillingGenerator(TransformerGenerator):
    def prepare(self) -> None:
        model, tokenizer = self.placed.abstract_model.module, self.texts.tokenizer
        self._is_diffusion = model.noise is not None
        if not (self._is_diffusion or model.task == "masked-lm") or tokenizer.find("mask") is None:
            hint = (
                f"Export its {min(get_parts(model))} with --part, and use that." if get_parts(model) else "Use another."
            )
            raise UserError(f"{self.name} is not a model that fills masks or continues text. {hint}")
        is_ordinary = np.isin(np.arange(padded_vocab(self.vocab_size)), tokenizer.ordinary_ids)
        self._mask, self._proposer = tokenizer["mask"], Proposer(self.placed, is_ordinary, tokenizer["mask"])
        denoiser = DENOISERS.get(model.noise)
        self._denoiser = None if denoiser is None else denoiser(self.placed, is_ordinary, tokenizer)

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        request.refuse("speculative", since=f"{self.name} is an encoder, and has no extra heads to draft from")
        diffuses = self._is_diffusion or bool(request.sampler or request.steps or request.block_length)
        laid_out = [
            self._row(prompt, suffixes[row] if suffixes else None, request, diffuses)
            for row, prompt in enumerate(prompts)
        ]
        tokens = rows_to_tokens([ids for ids, _ in laid_out])
        is_free, passes = np.asarray((tokens.ids == self._mask) & (tokens.segments > 0)), 0
        finishes = [finish for _, finish in laid_out]
        for ids in self._passes(tokens, is_free, request, diffuses):
            passes, new = passes + 1, [own[free].tolist() for own, free in zip(ids, is_free, strict=True)]
            if on_progress is not None:
                for row, text in enumerate(map(self._draft, prompts, new, finishes)):
                    on_progress(GenerationProgress(row, text, is_draft=True))
        return [self._result(*row, request, passes) for row in zip(prompts, new, finishes, strict=True)]

    def _row(self, prompt: str, suffix: str | None, request: Request, diffuses: bool) -> tuple[Ids, FinishReason]:
        texts, spelling = self.texts, self.texts.mask
        before = np.concatenate([texts.opening, texts.parsed(prompt)])
        # As it reads after a token, and not at the start of a text.
        after = np.concatenate([texts.parsed(f"{spelling}{suffix or ''}")[1:], texts.closing])
        if self._mask in after:
            raise UserError(f"--suffix has a {spelling}. To fill masks, give the whole text as the prompt.")
        if self._mask in before:
            if suffix is not None:
                raise UserError(
                    f"the prompt has {spelling} to fill, so --suffix has no use. Add its text to the prompt."
                )
            request.refuse("max_new_tokens", "stop", since=f"the prompt has {spelling} to fill")
            self.check_fits(len(before) + len(after))
            return np.concatenate([before, after]), "filled"
        if not diffuses:
            raise UserError(
                f"{self.name} is a masked LM, so the prompt needs a {spelling} for each token to fill. "
                "If it was trained by diffusion, name a --sampler."
            )
        count, finish = self.limit(len(before) + len(after), request)
        return np.concatenate([before, np.full(count, self._mask), after]), finish

    def _passes(self, tokens: Tokens, is_free: np.ndarray, request: Request, diffuses: bool) -> Iterator[np.ndarray]:
        if self._denoiser is not None:
            request.refuse(
                "block_length", *["sampler"] * (request.sampler != "ancestral"), since=f"{self.name} unmasks nothing"
            )
            sampling = TokenSampler.from_request(request, by_default=self._denoiser.samples_by_default)
            return self._denoiser.denoise(tokens, is_free, request.steps or _DENOISING_STEPS, sampling, request.seed)
        sampler = request.sampler or ("confidence" if request.block_length else "ancestral")
        steps = request.steps or (int(is_free.sum(axis=1).max()) if diffuses else 1)
        plans = [
            plan(np.flatnonzero(own), sampler, steps, request.block_length, np.random.default_rng([request.seed, row]))
            for row, own in enumerate(is_free)
        ]
        # Training's level of noise is a share of what may be masked.
        words = np.asarray(tokens.segments).sum(axis=1) - len(self.texts.opening) - len(self.texts.closing)
        host = self.objective.host_class
        spares_prompts = isinstance(host, PromptedDiffusion) and host.spares_prompts(self.objective.settings)
        maskable = is_free.sum(axis=1) if spares_prompts else words
        propose = self._proposer.on(
            tokens, maskable, TokenSampler.from_request(request, by_default=diffuses), request.seed
        )
        return unmask(propose, np.asarray(tokens.ids), is_free, plans)

    def _draft(self, prompt: str, ids: list[int], finish: FinishReason) -> str:
        def spelt(ids: list[int]) -> str:
            return self.texts.decoded(ids).replace(str(self.texts.mask), _SHOWN_MASK)

        return self.texts.with_masks_filled(prompt, ids, spelt)[0] if finish == "filled" else spelt(ids)

    def _result(self, prompt: str, ids: list[int], finish: FinishReason, request: Request, passes: int) -> Generation:
        if finish == "filled":
            text, fills = self.texts.with_masks_filled(prompt, ids, self.texts.decoded)
            return Generation(text, ids, finish, passes, list(map(str.strip, fills)))
        completion = Completion(self.texts, (), request.stop, (len(ids), finish), continues=bool(prompt))
        completion.add(ids)
        return Generation(completion.text, completion.ids, completion.finish or finish, passes)
