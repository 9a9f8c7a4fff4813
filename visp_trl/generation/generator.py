"""Inference: generate k completions for a prompt and its images, and return the best."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from visp_trl.context.specs import check_name, shareable
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.completions import (
    Completions,
    Images,
    OnProgress,
    Prompt,
    generate_completions,
    prepare_rows,
    request_row,
)
from visp_trl.generation.selection import Candidates, filter_toxic, rank
from visp_trl.models.pretrained import local_folder
from visp_trl.models.sharing_scope import sharing_weights
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.loading import open_policy
from visp_trl.policies.processor import Decoding, PolicyProcessor, Rows
from visp_trl.runtime import default_device, resolve_precision
from visp_trl.scoring.inference import as_at_inference, usable_ranker
from visp_trl.scoring.ranker import IncompleteRanker, load_ranker, saved_rewards
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.loading import validated
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import InferenceSettings

_NO_RANKER = "There is no reward to rank several completions with. Pass one (--reward SPEC), or use --k 1."


class SarcasmGenerator:
    """Generates completions for images and prompts, ranks them with a reward, and filters out the toxic ones.

    It serves a model of any task. Most callers make one with `from_pretrained`.

    Args:
        model: The policy. It is put in eval mode.
        processor: The policy's processor, which holds the prompt and the saved decoding options.
        ranker: Picks the best of k: a reward function, or what `load_rewards` returns. None samples one completion.
        precision: The mixed precision: "auto", "no", "bf16" or "fp16".

    Example:
        ```python
        generator = SarcasmGenerator.from_pretrained("runs/demo/model")
        best = generator("photo.jpg", target="the weather")
        scored = generator.candidates("photo.jpg", "the weather", k=10, seed=0)

        stock = SarcasmGenerator.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
        answer = stock(["before.jpg", "after.jpg"], prompt="What has changed?")
        ```
    """

    def __init__(self, model: Policy, processor: PolicyProcessor, ranker: Any = None, precision: str = "auto") -> None:
        self.model, self.processor = model.eval(), processor
        self.ranker = None if ranker is None else self._usable(ranker)
        self.toxicity_filter: ToxicityFilter | None = None
        self.precision = resolve_precision(precision, model.device)
        self._encoder = PromptEncoder(model, processor, self.precision, use_cache=False)
        self._missing_ranker: str | None = None
        """What the user must give, if the model has a ranker that it could not save whole."""

    @classmethod
    @sharing_weights()
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        reward: Any = (),
        reward_options: RewardOptions | str | None = None,
        extractors: Mapping[str, str] | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        show_toxic: bool = False,
        **prompting: Any,
    ) -> Self:
        """Load a saved model, with its ranker and its toxicity filter; or a stock one, which decodes greedily.

        Args:
            name: A folder or a Hub id.
            reward: SPECs or a reward function: the model's plug-ins again, which are not saved, or another ranker.
            reward_options: Each reward's options, by its name. They are laid over the saved ones.
            extractors: Replaces the tools that the model was trained with, as in `{"ocr": "rapidocr"}`.
            device: By default the GPU, if there is one.
            precision: The mixed precision: "auto", "no", "bf16" or "fp16".
            show_toxic: Keep the completions that the model would filter out.
            **prompting: `system_prompt`, `max_image_tokens`, `max_prompt_length` and `max_new_tokens`, in place of the
                saved ones. A stock model also takes `prompt_template` and `task`.

        Returns:
            The generator.
        """
        folder, device = local_folder(name), torch.device(device or default_device())
        precision = resolve_precision(precision, device)
        policy, processor = open_policy(name, precision, device, prompting)
        _replace_extractors(processor, extractors or {})
        generator = cls(policy, processor, precision=precision)
        if not show_toxic:
            generator.toxicity_filter = load_filter(folder, device, precision)
        specs = [reward] if isinstance(reward, str) else reward
        if not isinstance(specs, list | tuple) or not all(isinstance(spec, str) for spec in specs):
            if reward_options:
                raise UserError("`reward_options` go with SPECs. Give a function its options with functools.partial.")
            generator.ranker = generator._usable(reward)
        elif specs or reward_options or saved_rewards(folder):
            try:
                ranker = load_ranker(folder, specs, device, precision, reward_options, processor=processor)
                generator.ranker = ranker if ranker.rewards else None
            except IncompleteRanker as error:
                generator._missing_ranker = str(error)
        return generator

    def cache_images(self) -> None:
        """Keep a frozen encoder's outputs on disk, for images that are given as paths and met again."""
        self._encoder = PromptEncoder(self.model, self.processor, self.precision)
        if self.ranker:
            self.ranker.cache_images(include_large=False)

    def __call__(self, image: Images = None, target: str | None = None, **options: Any) -> str:
        """Generate the best completion for an image or a prompt.

        Args:
            image: A path or a PIL image; or a list of them, or None.
            target: What the completion is about, if the model's prompt has a target.
            **options: Those of `candidates`, such as `prompt`.

        Returns:
            Its text.

        Raises:
            UserError: If every completion was filtered out as toxic.
        """
        return self.candidates(image, target, **options).best().text

    def candidates(
        self,
        image: Images = None,
        target: str | None = None,
        *,
        prompt: Prompt | None = None,
        ocr: str | None = None,
        caption: str | None = None,
        objects: Sequence[str] | None = None,
        fields: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Candidates:
        """Generate k completions for an image or a prompt, with their scores.

        Args:
            image: A path or a PIL image; or a list of them, or None.
            target: What the completions are about, if the model's prompt has a target.
            prompt: A text, or messages up to the assistant's turn. It fills the template's `{prompt}`, or else
                replaces the template.
            ocr: The text in the image. This and the next two are extracted if the prompt needs them and they are None.
            caption: A caption of the image.
            objects: The names of the objects in it.
            fields: The other columns of the model's prompt template.
            **options: Those of `batch`.

        Returns:
            A list of `Candidate`, best first, without those filtered out as toxic, which its `withheld` counts.
        """
        columns = {"target": target, "ocr": ocr, "caption": caption, "objects": objects, **(fields or {})}
        return self.batch([request_row(self.processor, image, prompt, columns)], **options)[0]

    def batch(
        self,
        rows: Rows,
        *,
        k: int | None = None,
        decoding: str | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        length: str | None = None,
        strength: str | None = None,
        seed: int | None = None,
    ) -> list[Candidates]:
        """Generate and rank completions for many rows. A decoding option that is None is as saved with the model.

        Args:
            rows: Each has its `image` or `images`, if any, and its `prompt` or the columns that the model's needs.
            k: Completions for each row.
            decoding: "sample", "beam" or "greedy".
            temperature: The temperature of sampling.
            top_k: Sample from this many likeliest tokens; 0 is all.
            length: The length to ask for, of a model trained with `--controls length`.
            strength: The strength to ask for, of a model trained with `--controls strength`.
            seed: Seeds the sampling. None draws one.

        Returns:
            What `candidates` returns, for each row.
        """
        chosen = self.decoding(
            k=k, decoding=decoding, temperature=temperature, top_k=top_k, length=length, strength=strength
        )
        if seed is not None and seed < 0:
            raise UserError("The seed must not be negative.")
        return self.select(*self.generate(rows, chosen, secrets.randbits(32) if seed is None else seed))

    def decoding(self, **given: Any) -> Decoding:
        """Resolve the decoding options. Without a ranker, sampling gives one completion, as nothing could choose.

        Args:
            **given: Options of `batch`. Those that are not None replace the saved ones.

        Returns:
            The checked options, for `generate`.
        """
        saved = asdict(self.processor.decoding)
        saved["decoding"] = saved.pop("method")
        is_unranked = self.ranker is None and (given.get("decoding") or saved["decoding"]) == "sample"
        if is_unranked and not self._missing_ranker:
            saved["k"] = 1
        asked = {name: value for name, value in given.items() if value is not None}
        chosen = Decoding.of(validated(InferenceSettings, saved | asked))
        if is_unranked and chosen.k > 1:
            raise UserError(self._missing_ranker or _NO_RANKER)
        return chosen

    def generate(
        self,
        rows: Rows,
        decoding: Decoding,
        seed: int,
        first_row: int = 0,
        *,
        max_new_tokens: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> tuple[list[Row], Completions]:
        """Generate completions without ranking them: the first half of `batch`.

        Args:
            rows: As for `batch`.
            decoding: What `decoding` returns.
            seed: Seeds the sampling.
            first_row: The index of `rows[0]` in a table that is given in parts, so that they sample as the whole would.
            max_new_tokens: Replaces the saved limit, as far as the model has positions.
            on_progress: Called with a `Progress` before each token. An error that it raises stops the generation.

        Returns:
            The rows with their image context and controls filled in, and their completions.
        """
        prepared = prepare_rows(rows, self.processor, decoding, self.model.device)
        completions = generate_completions(
            self._encoder,
            prepared,
            decoding,
            seed,
            self.precision,
            first_row=first_row,
            max_new_tokens=max_new_tokens,
            on_progress=on_progress,
        )
        return prepared, completions

    def select(self, rows: Sequence[Row], completions: Completions) -> list[Candidates]:
        """Rank and filter completions: the second half of `batch`.

        Args:
            rows: The rows that `generate` returned.
            completions: Their completions.

        Returns:
            Each row's candidates, best first.
        """
        prompts = [self.processor.reward_prompt(row) for row in rows]
        ranked = rank(self.ranker, as_at_inference(rows, self.processor), prompts, completions)
        return filter_toxic(self.toxicity_filter, ranked)

    def _usable(self, ranker: Any) -> WeightedSum | None:
        usable = usable_ranker(WeightedSum.of(ranker), self.processor, is_named=True)
        return usable if usable.rewards else None


def _replace_extractors(processor: PolicyProcessor, given: Mapping[str, str]) -> None:
    for part, spec in given.items():
        if part not in processor.extractors:
            raise UserError(
                f"This model's prompt has no `{part}`, so nothing would use --{part}_extractor. Leave it out."
            )
        check_name(part, spec)
    processor.extractors = {part: given.get(part) or shareable(spec) for part, spec in processor.extractors.items()}
