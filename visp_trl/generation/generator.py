"""Inference: write k comments, return the best."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from visp_trl.context.specs import shareable
from visp_trl.data.images import ImageLike, load_image
from visp_trl.errors import UserError
from visp_trl.generation.selection import Candidate, rank
from visp_trl.generation.writing import as_prompted, write_comments
from visp_trl.models.collation import PromptCollator
from visp_trl.models.policy import VispModel
from visp_trl.models.pretrained import local_folder
from visp_trl.models.processor import Decoding, VispProcessor
from visp_trl.runtime import default_device, resolve_precision
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.ranker import load_ranker, saved_rewards
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import InferenceSettings


class SarcasmGenerator:
    """A policy, its processor and the reward that ranks its comments."""

    def __init__(self, model: VispModel, processor: VispProcessor, ranker: Any = None, precision: str = "auto") -> None:
        self.model, self.processor = model.eval(), processor
        self.ranker = None if ranker is None else RewardMix.of(ranker)
        self.precision = resolve_precision(precision, model.device)
        self._collator = PromptCollator(model, processor, self.precision, use_cache=False)
        self._why_unranked = "There is no reward to rank several comments with. Pass one (--reward SPEC), or use --k 1."

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        reward: Any = (),
        extractors: Mapping[str, str] | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> Self:
        """From a folder or a Hub id.

        `reward` is SPECs or a function: the model's plug-ins again, or another ranker. `extractors` replaces the
        tools that the model was trained with, as in `{"ocr": "rapidocr"}`.
        """
        folder, place = local_folder(name), torch.device(device or default_device())
        processor = VispProcessor.from_pretrained(folder)
        processor.extractors = {
            part: (extractors or {}).get(part) or shareable(spec) for part, spec in processor.extractors.items()
        }
        generator = cls(VispModel.from_pretrained(folder).to(place), processor, precision=precision)
        specs = [reward] if isinstance(reward, str) else reward
        saved = saved_rewards(folder)
        if not isinstance(specs, list | tuple) or not all(isinstance(spec, str) for spec in specs):
            generator.ranker = RewardMix.of(reward)
        elif specs or (saved and all(entry["kind"] != "plugin" for entry in saved)):
            generator.ranker = load_ranker(folder, specs, place, generator.precision)
        elif saved:
            plugins = " ".join(entry["name"] for entry in saved if entry["kind"] == "plugin")
            generator._why_unranked = (
                f"This model ranks its comments with a plug-in, whose code is not saved with it. "
                f"Pass it again (--reward {plugins}), or ask for one unranked comment (--k 1)."
            )
        return generator

    def cache_images(self) -> None:
        """Keep a frozen encoder's outputs on disk, for images that are given as paths and met again."""
        self._collator = PromptCollator(self.model, self.processor, self.precision)

    def __call__(self, image: ImageLike, target: str, **options: Any) -> str:
        """The best comment. The options are those of `candidates`."""
        return self.candidates(image, target, **options)[0].text

    def candidates(
        self,
        image: ImageLike,
        target: str,
        *,
        ocr: str | None = None,
        caption: str | None = None,
        objects: Sequence[str] | None = None,
        **options: Any,
    ) -> list[Candidate]:
        """All k comments, best first. What the prompt needs and is not given is read from the image."""
        load_image(image)
        row = {"image": image, "target": target, "ocr": ocr, "caption": caption, "objects": objects}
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
    ) -> list[list[Candidate]]:
        """`candidates` for each row. Options left out are those saved with the model; no seed means a random one."""
        given = {"k": k, "decoding": decoding, "temperature": temperature, "top_k": top_k}
        given |= {"length": length, "strength": strength}
        saved = asdict(self.processor.decoding)
        saved["decoding"] = saved.pop("method")
        chosen = Decoding.of(
            validated(InferenceSettings, saved | {name: value for name, value in given.items() if value is not None})
        )
        if self.ranker is None and chosen.k > 1 and chosen.method == "sample":
            raise UserError(self._why_unranked)
        if seed is not None and seed < 0:
            raise UserError("The seed must not be negative.")
        posts = as_prompted(rows, self.processor, chosen)
        comments = write_comments(
            self._collator, posts, chosen, secrets.randbits(32) if seed is None else seed, self.precision
        )
        return rank(self.ranker, posts, [self.processor.prompt(post) for post in posts], comments)
