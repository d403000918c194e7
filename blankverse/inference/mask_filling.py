"""Generation with an encoder, which fills a prompt's masks or diffuses a run of masks after the prompt."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from blankverse.checkpoint.trained import TrainedModel
from blankverse.data_pipeline.tokenizers.tokenizer import Ids
from blankverse.errors import UserError
from blankverse.inference.device_model import rows_to_tokens
from blankverse.inference.diffusion_samplers import (
    JUMP_SAMPLERS,
    Proposer,
    SamplerInputs,
    draft_text,
    plan_reveals,
    unmask,
)
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.request import FinishReason, Generation, GenerationProgress, OnProgress, Precision, Request
from blankverse.inference.text import Completion
from blankverse.inference.token_sampler import TokenSampler
from blankverse.models.embeddings import Tokens
from blankverse.models.weights import padded_vocab
from blankverse.objectives.protocols import get_parts

_DENOISING_STEPS = 200


class MaskFillingGenerator(TransformerGenerator):
    def __init__(self, trained: TrainedModel, dtype: Precision) -> None:
        super().__init__(trained, dtype)
        model, tokenizer = self.device_model.abstract_model.module, self.codec.tokenizer
        self._is_diffusion = model.noise is not None
        if not (self._is_diffusion or model.task == "masked-lm") or tokenizer.find("mask") is None:
            parts = get_parts(model)
            hint = f"Export its {min(parts)} with --part, and use that." if parts else "Use another."
            raise UserError(f"{self.name} is not a model that fills masks or continues text. {hint}")
        is_ordinary = np.isin(np.arange(padded_vocab(self.vocab_size)), tokenizer.ordinary_ids)
        self._mask = tokenizer["mask"]
        self._proposer = Proposer(self.device_model, is_ordinary, self._mask)
        sampler_class = JUMP_SAMPLERS.get(model.noise)
        self._jump_sampler = None if sampler_class is None else sampler_class(self.device_model, is_ordinary, tokenizer)

    def __call__(
        self, prompts: Sequence[str], suffixes: Sequence[str] | None, request: Request, on_progress: OnProgress | None
    ) -> list[Generation]:
        request.refuse("speculative", since=f"{self.name} is an encoder, and has no extra heads to draft from")
        diffuses = self._is_diffusion or bool(request.sampler or request.steps or request.block_length)
        laid_out = [
            self._lay_out(prompt, suffixes[row] if suffixes else None, request, diffuses)
            for row, prompt in enumerate(prompts)
        ]
        tokens = rows_to_tokens([ids for ids, _ in laid_out])
        is_free = np.asarray((tokens.ids == self._mask) & (tokens.segments > 0))
        passes = 0
        finishes = [finish for _, finish in laid_out]
        for ids in self._passes(tokens, is_free, request, diffuses):
            passes += 1
            new = [row_ids[free].tolist() for row_ids, free in zip(ids, is_free, strict=True)]
            if on_progress is not None:
                for row, text in enumerate(map(self._draft, prompts, new, finishes)):
                    on_progress(GenerationProgress(row, text, is_draft=True))
        return [self._result(*row, request, passes) for row in zip(prompts, new, finishes, strict=True)]

    def has_masks(self, prompt: str) -> bool:
        return self._mask in self.codec.encode_prompt(prompt)

    def _lay_out(self, prompt: str, suffix: str | None, request: Request, diffuses: bool) -> tuple[Ids, FinishReason]:
        """Return a prompt's row, with a mask for each token to generate, and the reason that it will finish with."""
        codec, mask_text = self.codec, self.codec.mask
        before = np.concatenate([codec.opening, codec.encode_prompt(prompt)])
        # Encode the suffix as it is after a token, not as it would be at the start of a text.
        after = np.concatenate([codec.encode_prompt(f"{mask_text}{suffix or ''}")[1:], codec.closing])
        if self._mask in after:
            raise UserError(f"--suffix contains a {mask_text}. To fill masks, give the whole text as the prompt.")
        if self._mask in before:
            if suffix is not None:
                raise UserError(
                    f"the prompt has {mask_text} to fill, so --suffix has no use. Add its text to the prompt."
                )
            request.refuse("max_new_tokens", "stop", since=f"the prompt has {mask_text} to fill")
            self.check_fits(len(before) + len(after))
            return np.concatenate([before, after]), "filled"
        if not diffuses:
            raise UserError(
                f"{self.name} is a masked LM, so the prompt needs a {mask_text} for each token to fill. "
                "If it was trained by diffusion, name a --sampler."
            )
        count, finish = self.new_token_limit(len(before) + len(after), request)
        return np.concatenate([before, np.full(count, self._mask), after]), finish

    def _passes(self, tokens: Tokens, is_free: np.ndarray, request: Request, diffuses: bool) -> Iterator[np.ndarray]:
        """Choose a sampler, and yield the rows after each of its forward passes."""
        samples = diffuses if self._jump_sampler is None else self._jump_sampler.samples_by_default
        token_sampler = TokenSampler.from_request(request, by_default=samples)
        inputs = SamplerInputs(tokens, is_free, token_sampler, np.uint32(request.seed))
        if self._jump_sampler is not None:
            unused = ["block_length"] if request.sampler == "ancestral" else ["block_length", "sampler"]
            request.refuse(*unused, since=f"{self.name} does not generate by unmasking")
            return self._jump_sampler.denoise(inputs, request.steps or _DENOISING_STEPS)
        sampler = request.sampler or ("confidence" if request.block_length else "ancestral")
        steps = request.steps or (int(is_free.sum(axis=1).max()) if diffuses else 1)
        plans = []
        for row, free in enumerate(is_free):
            rng = np.random.default_rng([request.seed, row])
            plans.append(plan_reveals(np.flatnonzero(free), sampler, steps, request.block_length, rng))
        # In training, the noise level is a fraction of the tokens that may be masked, and a prompt's may not be.
        words = np.asarray(tokens.segments).sum(axis=1) - len(self.codec.opening) - len(self.codec.closing)
        maskable = is_free.sum(axis=1) if getattr(self.objective.settings, "has_prompts", False) else words
        return unmask(self._proposer.bind(inputs, maskable), np.asarray(tokens.ids), is_free, plans)

    def _draft(self, prompt: str, ids: list[int], finish: FinishReason) -> str:
        show_masks = functools.partial(draft_text, self.codec)
        return self.codec.fill_masks(prompt, ids, show_masks)[0] if finish == "filled" else show_masks(ids)

    def _result(self, prompt: str, ids: list[int], finish: FinishReason, request: Request, passes: int) -> Generation:
        if finish == "filled":
            text, fills = self.codec.fill_masks(prompt, ids, self.codec.decode)
            return Generation(text, ids, finish, passes, list(map(str.strip, fills)))
        completion = Completion(self.codec, (), request.stop, (len(ids), finish), continues=bool(prompt))
        completion.add(ids)
        return Generation(completion.text, completion.ids, completion.finish or finish, passes)
