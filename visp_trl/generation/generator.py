"""Inference: write k comments, return the best."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from visp_trl.context.specs import check_name, shareable
from visp_trl.data.images import ImageLike, load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.selection import rank
from visp_trl.generation.withholding import Candidates, withhold
from visp_trl.generation.writing import Comments, as_prompted, refuse_unread, write_comments
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.loading import load_policy, load_processor
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.runtime import default_device, resolve_precision
from visp_trl.scoring.inference import as_at_inference, usable_ranker
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.ranker import IncompleteRanker, load_ranker, saved_rewards
from visp_trl.scoring.reward_models import PictureReward
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.settings.loading import validated
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import InferenceSettings

_NO_RANKER = "There is no reward to rank several comments with. Pass one (--reward SPEC), or use --k 1."


class SarcasmGenerator:
    """A policy, its processor, the reward that ranks its comments and any filter that withholds toxic ones."""

    def __init__(self, model: Policy, processor: PolicyProcessor, ranker: Any = None, precision: str = "auto") -> None:
        self.model, self.processor = model.eval(), processor
        self.ranker = None if ranker is None else self._usable(ranker)
        self.toxicity_filter: ToxicityFilter | None = None
        self.precision = resolve_precision(precision, model.device)
        self._reader = PromptEncoder(model, processor, self.precision, use_cache=False)
        self._missing_ranker: str | None = None
        """What the user must give, if the model has a ranker that it could not save whole."""

    @classmethod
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
    ) -> Self:
        """From a folder or a Hub id.

        `reward` is SPECs or a function: the model's plug-ins again, or another ranker. `reward_options` are laid
        over the saved ones. `extractors` replaces the tools that the model was trained with, as in
        `{"ocr": "rapidocr"}`. `show_toxic` keeps the comments that the model would withhold.
        """
        folder, place = local_folder(name), torch.device(device or default_device())
        processor = load_processor(folder)
        for part, spec in (extractors or {}).items():
            if part not in processor.extractors:
                raise UserError(
                    f"This model's prompt has no `{part}`, so nothing would use --{part}_extractor. Leave it out."
                )
            check_name(part, spec)
        processor.extractors = {
            part: (extractors or {}).get(part) or shareable(spec) for part, spec in processor.extractors.items()
        }
        generator = cls(
            load_policy(folder, resolve_precision(precision, place), device=place), processor, precision=precision
        )
        if not show_toxic:
            generator.toxicity_filter = load_filter(folder, place, generator.precision)
        specs = [reward] if isinstance(reward, str) else reward
        if not isinstance(specs, list | tuple) or not all(isinstance(spec, str) for spec in specs):
            if reward_options:
                raise UserError("`reward_options` go with SPECs. Give a function its options with functools.partial.")
            generator.ranker = generator._usable(reward)
        elif specs or reward_options or saved_rewards(folder):
            try:
                ranker = load_ranker(folder, specs, place, generator.precision, reward_options, processor=processor)
                generator.ranker = ranker if ranker.rewards else None
            except IncompleteRanker as error:
                generator._missing_ranker = str(error)
        return generator

    def cache_images(self) -> None:
        """Keep a frozen encoder's outputs on disk, for images that are given as paths and met again."""
        self._reader = PromptEncoder(self.model, self.processor, self.precision)
        for reward in self.ranker.rewards if self.ranker else ():
            if isinstance(reward.function, PictureReward):
                reward.function.cache_images()

    def __call__(self, image: ImageLike, target: str | None = None, **options: Any) -> str:
        """The best comment, or a `UserError` if all are withheld. The options are those of `candidates`."""
        return self.candidates(image, target, **options).best().text

    def candidates(
        self,
        image: ImageLike,
        target: str | None = None,
        *,
        ocr: str | None = None,
        caption: str | None = None,
        objects: Sequence[str] | None = None,
        fields: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Candidates:
        """The k comments, best first, without those withheld as toxic, which the list's `withheld` counts.

        What the prompt needs and is not given is read from the image. `fields` are the other columns of a model's
        prompt template.
        """
        load_image(image)
        row = {"image": image, "target": target, "ocr": ocr, "caption": caption, "objects": objects}
        row |= fields or {}
        refuse_unread(row, self.processor)
        return self.batch([row], **options)[0]

    def batch(
        self,
        rows: Sequence[Mapping[str, Any]],
        *,
        k: int | None = None,
        decoding: str | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        length: str | None = None,
        strength: str | None = None,
        seed: int | None = None,
        first_row: int = 0,
    ) -> list[Candidates]:
        """`candidates` for each row. Options left out are those saved with the model; no seed means a random one.

        `first_row` is the place of `rows[0]` in a table that is written in parts.
        """
        chosen = self.decoding(
            k=k, decoding=decoding, temperature=temperature, top_k=top_k, length=length, strength=strength
        )
        if seed is not None and seed < 0:
            raise UserError("The seed must not be negative.")
        return self.choose(*self.write(rows, chosen, secrets.randbits(32) if seed is None else seed, first_row))

    def decoding(self, **given: Any) -> Decoding:
        """The saved decoding, with those of `batch`'s options that are not None laid over it.

        A model that has no ranker samples one comment, since nothing could choose among more.
        """
        saved = asdict(self.processor.decoding)
        saved["decoding"] = saved.pop("method")
        is_unranked = self.ranker is None and (given.get("decoding") or saved["decoding"]) == "sample"
        if is_unranked and not self._missing_ranker:
            saved["k"] = 1
        chosen = Decoding.of(
            validated(InferenceSettings, saved | {name: value for name, value in given.items() if value is not None})
        )
        if is_unranked and chosen.k > 1:
            raise UserError(self._missing_ranker or _NO_RANKER)
        return chosen

    def write(
        self, rows: Sequence[Mapping[str, Any]], decoding: Decoding, seed: int, first_row: int = 0
    ) -> tuple[list[Row], Comments]:
        """The first half of `batch`: the posts as they were prompted, and their comments."""
        posts = as_prompted(rows, self.processor, decoding, self.model.device)
        return posts, write_comments(self._reader, posts, decoding, seed, self.precision, first_row=first_row)

    def choose(self, posts: Sequence[Row], comments: Comments) -> list[Candidates]:
        """The second half: each post's comments, ranked and filtered."""
        prompts = [self.processor.prompt(post) for post in posts]
        ranked = rank(self.ranker, as_at_inference(posts, self.processor), prompts, comments)
        return withhold(self.toxicity_filter, ranked)

    def _usable(self, ranker: Any) -> RewardMix | None:
        mix = usable_ranker(RewardMix.of(ranker), self.processor, is_named=True)
        return mix if mix.rewards else None
