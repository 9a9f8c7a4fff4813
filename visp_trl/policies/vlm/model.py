"""A chat model as a policy: a vision-language model, or a text-only one."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from visp_trl.engine.batch import gather
from visp_trl.engine.decoding import share_cache
from visp_trl.engine.images import Features, ImageFeatures
from visp_trl.engine.sharing import encode_images, share_prompts
from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.models.kernels import tune_encoder, without_cudnn_plans
from visp_trl.models.pretrained import load_config, local_folder, locate, pinned, public_name, saved_config
from visp_trl.policies.distribution import PackedTargets, Targets, projected_logprobs, token_logprobs
from visp_trl.policies.interface import EncodedImage, FrozenEncoder, LoraScope, Policy, Scored, Step, Stepper
from visp_trl.policies.lora import adapter_base, attach_adapter, base_policy, is_adapter, merged
from visp_trl.policies.packing import unpack
from visp_trl.policies.vlm import lending
from visp_trl.policies.vlm.weights import encoder_names, is_quantised, load_stock, saved_value_head, sees_images

_REMEMBERED_BYTES = 2**27  # of image features, beside those that a run keeps on disk
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass
class ChatPrompt:
    """One row's whole prompt. It stays on the host, where the model lays out its tokens."""

    ids: Tensor
    images: list[EncodedImage]


class VLMPolicy(Policy):
    """Its weights have the stock model's names, so that it, and an adapter on it, is saved as the stock model's."""

    rows_per_cpu_batch = 4  # encoding an image takes seconds, beside which a larger batch saves little

    model: Any
    lm_head: nn.Linear

    def __init__(self, stock: Any) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # not as a submodule, which would name every weight twice
        self.model, self.lm_head, self.value_head = stock.model, stock.lm_head, None
        share_prompts(stock, image_cache_bytes=_REMEMBERED_BYTES, share_dropout=True, quiet=True)
        if sees_images(stock.config):
            tune_encoder(stock.config.vision_config)
        self.token_types = [name for name in _TOKEN_TYPES if name in inspect.signature(self.model.forward).parameters]
        self.config.value_head, self.origin = False, {}
        self.eval()

    def __getattr__(self, name: str) -> Any:
        """`Trainer` and PEFT ask for what a Transformers model has: its config, checkpointing and quantisation."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "stock" not in vars(self):
                raise
            return getattr(self.stock, name)

    @classmethod
    def from_base(
        cls,
        name: str,
        *,
        freeze_image_encoder: bool | None = None,
        precision: str = "no",
        load_in_4bit: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        """Load a stock model or an adapter. By default its vision encoder is frozen, unless we trained that."""
        stock = load_stock(name, precision, load_in_4bit, device)
        config = stock.config
        config.sources = {"policy_model": public_name(name)}
        saved = getattr(config, "freeze_image_encoder", True)
        is_open = freeze_image_encoder is not None and sees_images(config)
        config.freeze_image_encoder = freeze_image_encoder if is_open else saved
        policy = cls(stock)
        policy.origin = {"policy_model": pinned(name)} | ({"quantization": "4bit"} if load_in_4bit else {})
        return policy

    @classmethod
    def from_pretrained(
        cls, name: str | Path, precision: str = "no", dequantize: bool = False, device: torch.device | None = None
    ) -> Any:
        """A saved policy. An adapter is merged in fp32; on fewer bits it stays apart, as merging would round it."""
        folder = local_folder(name)
        if lender := lending.lender_of_all(folder, precision):
            policy = cls._borrowing(lender, folder, precision)
        elif not is_adapter(folder):
            policy = cls.from_base(pinned(str(name)), precision=precision)
            policy.config.sources = saved_config(folder).get("sources", policy.config.sources)
            lending.offer(policy)
        if lender or not is_adapter(folder):
            if weights := saved_value_head(folder):
                policy.set_value_head(True)
                policy.get_submodule("value_head").load_state_dict(weights)
            return policy
        stays_apart = lending.keeps_adapter_apart(folder)
        policy = cls.under_adapter(folder, precision, device)
        if is_quantised(policy.config) and dequantize:
            policy.stock.dequantize()
        model = attach_adapter(policy, folder)
        if precision != "no" or is_quantised(policy.config) or stays_apart:
            return base_policy(model).eval()
        lending.withdraw(policy)
        return merged(model)

    @classmethod
    def under_adapter(cls, folder: Path, precision: str, device: torch.device | None = None) -> Self:
        """The policy that a saved adapter was trained on."""
        if lender := lending.lender_of_base(folder, precision):
            return cls._borrowing(lender, folder, precision)
        base, config = adapter_base(folder), load_config(str(folder))
        policy = cls.from_base(
            base["policy_model"],
            freeze_image_encoder=config.freeze_image_encoder,
            precision=precision,
            load_in_4bit="quantization" in base,
            device=device,
        )
        policy.config.update({name: value for name, value in vars(config).items() if name.endswith("grid_pinpoints")})
        lending.offer(policy)
        return policy

    @classmethod
    def _borrowing(cls, lender: Self, folder: Path, precision: str) -> Self:
        policy = cls(lending.on_weights_of(lender, folder, precision))
        policy.origin = lender.origin
        lending.offer(policy)
        return policy

    def save_pretrained(self, save_directory: str | Path) -> None:
        self.config.use_cache = self.config.get_text_config().use_cache = True  # `Trainer` turns it off
        # The original format renames weights, and resuming would then skip them.
        self.stock.save_pretrained(save_directory, state_dict=self.state_dict(), save_original_format=False)

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def encoder(self) -> nn.Module:
        return nn.ModuleList(getattr(self.model, part) for part in encoder_names(self.model))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stock.training = mode
        if self.config.freeze_image_encoder:
            self.encoder.eval().requires_grad_(False)
        return self

    def describe(self) -> str:
        return describe(self.config)

    def vocabulary_head(self) -> nn.Linear:
        return self.lm_head

    def lora_scope(self) -> LoraScope:
        """Adapters go in the decoder, and in a vision encoder that is not frozen."""
        frozen = encoder_names(self.model) if self.config.freeze_image_encoder else []
        parts = [name for name, _ in self.model.named_children() if name not in frozen]
        names = {module: name for name, module in self.named_modules()}
        layers = [names[layer] for layer in self.decoder.layers] if self.config.freeze_image_encoder else []
        heads = [] if self.value_head is None else ["value_head"]
        return LoraScope([f"model.{part}" for part in parts], heads, layers)

    def check_lengths(self, prompt: int, comment: int) -> None:
        positions = self.decoder.config.max_position_embeddings
        if prompt + comment > positions:
            raise UserError(f"The model has {positions} positions. Lower --max_prompt_length or --max_new_tokens.")

    def check_precision(self, precision: str) -> None:
        if precision == "fp16" and self.config.model_type.startswith("gemma3"):
            raise UserError(
                f"A {self.config.model_type} model overflows in fp16. Use --mixed_precision bf16, or `no` on a GPU "
                "that lacks bf16."
            )

    def stock_base(self) -> dict[str, Any]:
        name, kind = self.origin["policy_model"], type(self.stock)
        fields: dict[str, Any] = {
            "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        }
        if (hub_id := HubId.parse(name)) and not hub_id.subfolder:
            return fields | {"base_model_name_or_path": hub_id.repo, "revision": hub_id.revision}
        return fields | {"base_model_name_or_path": locate(name)}

    def frozen_encoder(self) -> FrozenEncoder | None:
        is_frozen = self.config.freeze_image_encoder and sees_images(self.config)
        return FrozenEncoder(self.encoder, self.config.model_type, batched=False) if is_frozen else None

    def encode_images(self, images: Sequence[EncodedImage]) -> list[EncodedImage]:
        """`states` are (layers, tokens, width): for the decoder's input, and for each later layer that is fed."""
        taken, encoded = inspect.signature(self.model.get_image_features).parameters, []
        for image in images:
            inputs = {name: tensor.to(self.device) for name, tensor in image.items() if name in taken}
            with without_cudnn_plans():
                crops = encode_images(self.model, inputs)
            kept = {name: tensor for name, tensor in image.items() if "pixel" not in name}
            encoded.append(kept | {"states": torch.cat([torch.stack(layers) for layers in crops], dim=1)})
        return encoded

    def with_image_vector(self, **prompt: Any) -> tuple[dict[str, Any], Tensor | None]:
        """The vector is the mean of the image tokens that the decoder gets."""
        if not sees_images(self.config):
            return prompt, None
        chats = [ChatPrompt(chat.ids, list(map(self._encoded, chat.images))) for chat in prompt["chats"]]
        blank = torch.zeros(0, self.decoder.config.hidden_size, device=self.device)
        tokens = [
            torch.cat([blank, *(crop[0] for image in chat.images for crop in self._features(image))]) for chat in chats
        ]
        return prompt | {"chats": chats}, torch.stack([states.sum(0) / max(len(states), 1) for states in tokens])

    def score(self, groups: Sequence[Targets], **prompt: Any) -> list[Scored]:
        scored = []
        for group, states in zip(groups, self.completion_states(groups, **prompt), strict=True):
            logprobs = self.logprobs(states, group.packed())
            logits = partial(self.logits, states)
            scored.append(Scored(unpack(logprobs, group.mask), unpack(states, group.mask), logits))
        return scored

    def logits(self, states: Tensor) -> Tensor:
        """The logits for the decoder's last states. Granite and Cohere scale them, and Gemma 2 caps them."""
        logits, cap = self.lm_head(self._scaled(states)), getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def logprobs(self, states: Tensor, targets: PackedTargets) -> Tensor:
        """The (tokens,) log-probabilities of the targets, from the (tokens, width) states that predict them."""
        if getattr(self.config, "final_logit_softcapping", None):
            return token_logprobs(self.logits(states), targets)
        return projected_logprobs(self._scaled(states), self.lm_head.weight, self.lm_head.bias, targets)

    def _scaled(self, states: Tensor) -> Tensor:
        scale = getattr(self.config, "logit_scale", 1) / getattr(self.config, "logits_scaling", 1)
        return states if scale == 1 else states * scale

    def completion_states(
        self, groups: Sequence[Targets], also_of_layer: int | None = None, **prompt: Any
    ) -> list[Tensor]:
        """For each group, the (tokens, width) states that predict its real tokens, in order.

        With `also_of_layer`, that layer's states follow them, to twice the width.
        """
        chats: Sequence[ChatPrompt] = prompt["chats"]
        # A row for each completion, without its last token, which predicts nothing. The engine reads a prompt once.
        completions = [
            (owner, ids)
            for group in groups
            for owner, of_prompt in enumerate(group.token_lists())
            for ids in of_prompt
            if ids
        ] or [(0, [])]
        rows = [torch.cat([chats[owner].ids, torch.tensor(ids[:-1], dtype=torch.long)]) for owner, ids in completions]
        inputs = self._inputs(rows, "right", chats, [owner for owner, _ in completions])
        wanted = {} if also_of_layer is None else {"output_hidden_states": [also_of_layer + 1]}
        output = self.model(**inputs, **wanted, use_cache=False)
        layers = [output.last_hidden_state] + (
            [] if also_of_layer is None else [output.hidden_states[also_of_layer + 1]]
        )

        width = inputs["input_ids"].shape[1]
        places = [
            row * width + len(chats[owner].ids) - 1 + at
            for row, (owner, ids) in enumerate(completions)
            for at in range(len(ids))
        ]
        states = torch.cat([gather(layer.flatten(0, 1), torch.tensor(places, dtype=torch.long)) for layer in layers], 1)
        if "mm_encoder_outputs" not in inputs and torch.is_grad_enabled() and not self.config.freeze_image_encoder:
            # Other processes may have images, and wait for this one's share of the encoder's gradients.
            states = states + sum(
                0 * weight.flatten()[0] for weight in self.encoder.parameters() if weight.requires_grad
            )
        return list(states.split([int(group.mask.sum()) for group in groups]))

    def start(self, **prompt: Any) -> tuple[Stepper, Step]:
        chats: Sequence[ChatPrompt] = prompt["chats"]
        inputs = self._inputs([chat.ids for chat in chats], "left", chats, range(len(chats)))
        cache, is_real = DynamicCache(config=self.decoder.config), inputs["attention_mask"]
        has_grid = "image_grid_thw" in inputs  # Qwen-VL then numbers the positions itself, and notes how many it saved
        positions = None if has_grid else (is_real.cumsum(1) - 1).clamp(min=0)
        states = self.model(**inputs, position_ids=positions, cache=cache, use_cache=True).last_hidden_state[:, -1]
        share_cache(cache)
        next_positions = is_real.sum(1, keepdim=True) + (self.model.rope_deltas if has_grid else 0)
        return _CacheStepper(self, cache, is_real, next_positions), Step(self.logits(states), states)

    def _inputs(
        self, rows: list[Tensor], padding_side: str, chats: Sequence[ChatPrompt], owners: Sequence[int]
    ) -> dict[str, Any]:
        """The stock model's inputs for rows of token ids, each of which starts with the prompt `chats[owner]`."""
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=padding_side).to(self.device)
        inputs: dict[str, Any] = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        inputs |= {name: (ids == self.config.image_token_id).long() for name in self.token_types}
        features = [[crop for image in chat.images for crop in self._features(image)] for chat in chats]
        if shown := [crop for owner in owners for crop in features[owner]]:
            inputs["mm_encoder_outputs"] = {"image": ImageFeatures.of(self.model, shown)}
        images = [image for owner in owners for image in chats[owner].images]
        if grids := [image["image_grid_thw"] for image in images if "image_grid_thw" in image]:
            inputs["image_grid_thw"] = torch.cat(grids).to(self.device)
        return inputs

    def _encoded(self, image: EncodedImage) -> EncodedImage:
        return image if "states" in image else self.encode_images([image])[0]

    def _features(self, image: EncodedImage) -> list[Features]:
        """An image's features: none for a description, and apart for each of Gemma's crops."""
        states = self._encoded(image)["states"].to(self.device)
        if not len(states):
            return []
        return [tuple(crop) for crop in states.split(getattr(self.config, "mm_tokens_per_image", states.shape[1]), 1)]


class _CacheStepper:
    """Decodes through the stock model, on a cache in which a prompt's completions share its keys and values."""

    def __init__(self, policy: VLMPolicy, cache: DynamicCache, is_real: Tensor, positions: Tensor) -> None:
        self.policy, self.cache, self.is_real, self.positions = policy, cache, is_real, positions

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.is_real, self.positions = self.is_real[rows], self.positions[rows]

    def step(self, tokens: Tensor) -> Step:
        self.is_real = nn.functional.pad(self.is_real, (0, 1), value=1)
        inputs = {"input_ids": tokens[:, None], "attention_mask": self.is_real, "position_ids": self.positions}
        states = self.policy.decoder(**inputs, cache=self.cache, use_cache=True).last_hidden_state[:, 0]
        self.positions = self.positions + 1
        return Step(self.policy.logits(states), states)


def describe(config: Any) -> str:
    state = "frozen" if config.freeze_image_encoder else "trained"
    sight = f"with its vision encoder {state}" if sees_images(config) else "which reads text alone"
    return f"{config.sources['policy_model']} ({config.model_type}), {sight}"
