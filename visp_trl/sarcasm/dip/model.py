"""DIP, the Dual Incongruity Perceiving network (Wen, Jia and Yang, CVPR 2023), made safe to use as a reward."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import MODEL_MAPPING, AutoConfig, AutoModel
from transformers.utils import ModelOutput

from visp_trl.errors import UserError
from visp_trl.models import pretrained
from visp_trl.models.texts import SAMPLE_TEXTS, spare_token, trying_out
from visp_trl.sarcasm.dip.layers import CorrelationPooling, CosineBanks, SentimentHead, VarianceWeighting
from visp_trl.sarcasm.dip.losses import polarity_loss, sentiment_contrast_loss


class DIPConfig(pretrained.StampedConfig):
    """The shape of a `DIPModel`. `text_tower` and `image_tower` are its two encoders' configs."""

    model_type = "visp_dip"

    text_tower: dict[str, Any] | None = None
    image_tower: dict[str, Any] | None = None
    sources: dict[str, str] | None = None
    """The names of the pretrained models that the towers started from."""
    freeze_image_tower: bool = False
    correlation_channels: int = 64
    bank_size: int = 256
    contrast_temperature: float = 0.2


@dataclass
class DIPOutput(ModelOutput):
    """What `DIPModel` returns. The loss and its terms need labels."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    """(posts,); its sigmoid is the probability of sarcasm."""
    loss_terms: dict[str, Tensor] | None = None


class DIPModel(pretrained.CompositeModel):
    """Scores how sarcastic a text is on an image, by their mismatch in sentiment and in meaning.

    Args:
        config: Its shape.
        text_tower: A pretrained text encoder. By default one is built from `config`, with random weights.
        image_tower: A pretrained vision encoder, likewise.
    """

    config_class = DIPConfig
    base_model_prefix = "dip"

    def __init__(self, config: DIPConfig, text_tower: Any = None, image_tower: Any = None) -> None:
        super().__init__(config)
        self.text_tower = text_tower or _build_tower(config.text_tower)
        self.image_tower = image_tower or _build_tower(config.image_tower)
        width = self.text_tower.config.hidden_size
        self.pooling = CorrelationPooling(config.correlation_channels)
        self.sentiment = SentimentHead(width)
        self.image_weighting, self.text_weighting = VarianceWeighting(width), VarianceWeighting(width)
        self.image_projection, self.text_projection = nn.Linear(width, width), nn.Linear(width, width)
        # The image side starts near 1, so the product carries the text's signal from the first step.
        nn.init.normal_(self.image_projection.weight, std=0.1 / width**0.5)
        nn.init.ones_(self.image_projection.bias)
        self.banks = CosineBanks(config.bank_size)
        self.classifier = nn.Linear(2 * width, 1)
        self.post_init()

    @classmethod
    def from_parts(cls, text_model: str, image_model: str, *, freeze_image_tower: bool = False) -> Self:
        """An untrained detector on two pretrained encoders of equal width.

        Args:
            text_model: The folder or Hub id of a text encoder, such as BERT.
            image_model: That of a ViT.
            freeze_image_tower: Whether the ViT stays as it is in training.
        """
        pretrained.refuse_quantised(text_model, image_model)
        text, image = _tower_configs(text_model, image_model)
        names = {"text_model": text_model, "image_model": image_model}
        config = DIPConfig(
            text_tower=pretrained.config_to_dict(text),
            image_tower=pretrained.config_to_dict(image),
            sources={role: pretrained.public_name(name) for role, name in names.items()},
            freeze_image_tower=freeze_image_tower,
        )
        text_tower = pretrained.load_weights(AutoModel, text_model, **_without_pooler(text))
        _check_text_tower(text_model, text_tower)
        return cls(config, text_tower, pretrained.load_weights(AutoModel, image_model, **_without_pooler(image)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_image_tower:
            self.image_tower.eval().requires_grad_(False)
        return self

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """Patch states, (images, patches, width)."""
        return self.image_tower(pixel_values=pixel_values).last_hidden_state

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Tensor | None = None,
        image_states: Tensor | None = None,
        labels: Tensor | None = None,
        word_polarities: Tensor | None = None,
    ) -> DIPOutput:
        """Score a batch of posts.

        Args:
            input_ids: The texts, (posts, tokens).
            attention_mask: 0 on padding, (posts, tokens).
            pixel_values: The pictures, (posts, 3, height, width).
            image_states: What `encode_images` returns, in place of `pixel_values`.
            labels: 1 for a sarcastic post and 0 for a plain one, (posts,). They add the loss.
            word_polarities: Each token's sentiment from -1 to 1, (posts, tokens). The loss needs it.
        """
        if image_states is None:
            assert pixel_values is not None, "give pixel_values or image_states"
            image_states = self.encode_images(pixel_values)
        tokens = self.text_tower(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        image, text = self.pooling(image_states, tokens, attention_mask)

        image_sentiment, image_polarity = self.sentiment(image)
        text_sentiment, text_polarity = self.sentiment(text)
        affective_evidence = (image_polarity - text_polarity).abs()

        image_meaning = self.image_weighting(self.image_projection(image))
        text_meaning = self.text_weighting(self.text_projection(text))
        cosines = F.cosine_similarity(image_meaning.float(), text_meaning.float(), dim=-1)
        factual_evidence = self.banks(cosines)

        products = torch.cat([image_meaning * text_meaning, image_sentiment * text_sentiment], dim=-1)
        logits = self.classifier(products).squeeze(-1).float() + affective_evidence + factual_evidence
        if labels is None:
            return DIPOutput(logits=logits)

        assert word_polarities is not None, "the loss needs word_polarities"
        if self.training:
            self.banks.remember(cosines, labels)
        terms = {
            "bce": F.binary_cross_entropy_with_logits(logits, labels.float()),
            "polarity": polarity_loss(self.sentiment(tokens)[1], word_polarities, attention_mask),
            "sentiment_contrast": sentiment_contrast_loss(
                image_sentiment, text_sentiment, image_polarity, text_polarity, self.config.contrast_temperature
            ),
        }
        return DIPOutput(loss=torch.stack(list(terms.values())).sum(), logits=logits, loss_terms=terms)


def _tower_configs(text_model: str, image_model: str) -> tuple[Any, Any]:
    text, image = pretrained.load_config(text_model), pretrained.load_config(image_model)
    is_text = all(hasattr(text, name) for name in ("vocab_size", "hidden_size")) and not hasattr(text, "patch_size")
    if text.is_encoder_decoder or not is_text or type(text) not in MODEL_MAPPING:
        raise UserError(f"DIP's text model must be an encoder such as BERT, and `{text_model}` is {text.model_type}.")
    if not hasattr(image, "patch_size") or hasattr(image, "vocab_size"):
        raise UserError(f"DIP's image model must be a ViT, and `{image_model}` is {image.model_type}.")
    if text.hidden_size != image.hidden_size:
        raise UserError(
            f"DIP's towers must be equally wide: `{text_model}` has {text.hidden_size} channels "
            f"and `{image_model}` has {image.hidden_size}."
        )
    return text, image


def _check_text_tower(name: str, tower: Any) -> None:
    """Refuse an encoder whose states depend on the padding that the rest of a batch calls for."""
    tokenizer = pretrained.load_tokenizer(name)
    if not tokenizer.is_fast:
        raise UserError(f"DIP needs to know which word a token is part of, and the tokenizer of `{name}` cannot say.")
    with trying_out(name, "DIP's text model"):
        for text in SAMPLE_TEXTS:
            ids = tokenizer(text, return_tensors="pt")["input_ids"]
            mask, length = torch.ones_like(ids), ids.shape[1]
            alone = tower(input_ids=ids, attention_mask=mask).last_hidden_state
            padded_ids = F.pad(ids, (0, 9), value=spare_token(tokenizer))
            padded = tower(input_ids=padded_ids, attention_mask=F.pad(mask, (0, 9))).last_hidden_state
            if alone.shape[1:] != (length, tower.config.hidden_size):
                raise UserError(f"`{name}` cannot be DIP's text model: it gives no state of its width for each token.")
            if not torch.allclose(padded[:, :length], alone, rtol=0, atol=2e-5 * alone.abs().max()):
                raise UserError(
                    f"`{name}` cannot be DIP's text model: padding changes its states, so a score would depend on "
                    "the batch. Choose an encoder such as BERT."
                )


def _without_pooler(config: Any) -> dict[str, bool]:
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(config)].__init__).parameters
    return {"add_pooling_layer": False} if has_pooler else {}


def _build_tower(values: Any) -> Any:
    config = pretrained.config_from_dict(values)
    return AutoModel.from_config(config, dtype=torch.float32, **_without_pooler(config))


AutoConfig.register(DIPConfig.model_type, DIPConfig)
