"""A vision-language model as a policy."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.models.kernels import tune_for_decoding, without_cudnn_plans
from visp_trl.models.pretrained import load_config, local_folder, locate, pinned, public_name, saved_config
from visp_trl.policies.distribution import Targets, projected_logprobs
from visp_trl.policies.interface import EncodedImage, FrozenEncoder, LoraScope, Policy, Scored, Step, Stepper
from visp_trl.policies.lora import adapter_base, attach_adapter, base_policy, is_adapter, merged
from visp_trl.policies.packing import unpack
from visp_trl.policies.vlm.architectures import architecture_of
from visp_trl.policies.vlm.attention import SHARED_PROMPT, TOWER, Layout, Trees
from visp_trl.policies.vlm.chat import ChatPrompt
from visp_trl.policies.vlm.stepper import SharedPromptStepper
from visp_trl.policies.vlm.tree import TokenTree
from visp_trl.policies.vlm.weights import is_quantised, load_stock, saved_value_head


class VLMPolicy(Policy):
    """Its weights have the stock model's names, so that it, and an adapter on it, is saved as the stock model's."""

    rows_per_cpu_batch = 4  # reading a picture takes seconds, beside which a larger batch saves little

    model: Any
    lm_head: nn.Linear

    def __init__(self, stock: Any) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # not as a submodule, which would name every weight twice
        self.model, self.lm_head, self.value_head = stock.model, stock.lm_head, None
        self.architecture = architecture_of(stock.config, stock.name_or_path)
        self.decoder.config._attn_implementation = SHARED_PROMPT
        getattr(self.model, self.architecture.tower[0]).config._attn_implementation = TOWER
        tune_for_decoding(nn.ModuleList([self.decoder, self.lm_head]))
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
        """From a stock model or an adapter. By default the tower is frozen, unless it is ours and was trained."""
        stock = load_stock(name, precision, load_in_4bit, device)
        config = stock.config
        config.sources = {"policy_model": public_name(name)}
        saved = getattr(config, "freeze_image_encoder", True)
        config.freeze_image_encoder = saved if freeze_image_encoder is None else freeze_image_encoder
        policy = cls(stock)
        policy.origin = {"policy_model": pinned(name)} | ({"quantization": "4bit"} if load_in_4bit else {})
        return policy

    @classmethod
    def from_pretrained(
        cls, name: str | Path, precision: str = "no", dequantize: bool = False, device: torch.device | None = None
    ) -> Any:
        """A saved policy. An adapter is merged in fp32; on fewer bits it stays apart, as merging would round it."""
        folder = local_folder(name)
        if not is_adapter(folder):
            policy = cls.from_base(pinned(str(name)), precision=precision)
            policy.config.sources = saved_config(folder).get("sources", policy.config.sources)
            if weights := saved_value_head(folder):
                policy.set_value_head(True)
                policy.get_submodule("value_head").load_state_dict(weights)
            return policy
        policy = cls.under_adapter(folder, precision, device)
        if is_quantised(policy.config) and dequantize:
            policy.stock.dequantize()
        model = attach_adapter(policy, folder)
        return merged(model) if precision == "no" and not is_quantised(policy.config) else base_policy(model).eval()

    @classmethod
    def under_adapter(cls, folder: Path, precision: str, device: torch.device | None = None) -> Self:
        """The policy that a saved adapter was trained on."""
        base, frozen = adapter_base(folder), load_config(str(folder)).freeze_image_encoder
        return cls.from_base(
            base["policy_model"],
            freeze_image_encoder=frozen,
            precision=precision,
            load_in_4bit="quantization" in base,
            device=device,
        )

    def save_pretrained(self, save_directory: str | Path) -> None:
        self.config.use_cache = self.config.get_text_config().use_cache = True  # `Trainer` turns it off
        # The original format renames weights, and resuming would then skip them.
        self.stock.save_pretrained(save_directory, state_dict=self.state_dict(), save_original_format=False)

    @property
    def decoder(self) -> Any:
        return getattr(self.model, self.architecture.decoder)

    @property
    def tower(self) -> nn.Module:
        return nn.ModuleList(getattr(self.model, part) for part in self.architecture.tower)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stock.training = mode
        if self.config.freeze_image_encoder:
            self.tower.eval().requires_grad_(False)
        return self

    def describe(self) -> str:
        return describe(self.config)

    def vocabulary_head(self) -> nn.Linear:
        return self.lm_head

    def lora_scope(self) -> LoraScope:
        """Adapters go in the decoder, and in a tower that is not frozen."""
        parts = [self.architecture.decoder, *(() if self.config.freeze_image_encoder else self.architecture.tower)]
        return LoraScope([f"model.{part}" for part in parts], [] if self.value_head is None else ["value_head"])

    def check_lengths(self, prompt: int, comment: int) -> None:
        positions = self.decoder.config.max_position_embeddings
        if prompt + comment > positions:
            raise UserError(f"The model has {positions} positions. Lower --max_prompt_length or --max_new_tokens.")

    def check_precision(self, precision: str) -> None:
        if precision == "fp16" and self.architecture.overflows_in_fp16:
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
        return (
            FrozenEncoder(self.tower, self.config.model_type, batched=False)
            if self.config.freeze_image_encoder
            else None
        )

    def encode_images(self, pictures: Sequence[EncodedImage]) -> list[EncodedImage]:
        read = []
        for picture in pictures:
            inputs = {
                name: picture[name].to(self.device) for name in self.architecture.picture_inputs if name in picture
            }
            with without_cudnn_plans():
                states = self.architecture.states(self.model.get_image_features(**inputs, return_dict=True))
            read.append({name: one for name, one in picture.items() if "pixel" not in name} | {"states": states})
        return read

    def score(self, groups: Sequence[Targets], **prompt: Any) -> list[Scored]:
        scored = []
        for group, states in zip(groups, self.completion_states(groups, **prompt), strict=True):
            logprobs = projected_logprobs(states, self.lm_head.weight, self.lm_head.bias, group.packed())
            scored.append(Scored(unpack(logprobs, group.mask), unpack(states, group.mask)))
        return scored

    def completion_states(
        self, groups: Sequence[Targets], also_of_layer: int | None = None, **prompt: Any
    ) -> list[Tensor]:
        """For each group, the (tokens, width) states that predict its real tokens, in order.

        With `also_of_layer`, that layer's states follow them, to twice the width.
        """
        trees = self._trees(prompt["chats"])
        places = [
            [
                [at for comment in own for at in tree.add(comment)]
                for tree, own in zip(trees, group.token_lists(), strict=True)
            ]
            for group in groups
        ]
        if also_of_layer is None:
            states = self._read(prompt["chats"], trees)[0]
        else:
            inner: list[Tensor] = []
            with self.decoder.layers[also_of_layer].register_forward_hook(lambda *call: inner.append(call[-1][0])):
                states = torch.cat([self._read(prompt["chats"], trees)[0], *inner], dim=1)
        starts = [0, *accumulate(len(tree.ids) for tree in trees[:-1])]
        return [
            states[[start + at for start, own in zip(starts, by_tree, strict=True) for at in own]] for by_tree in places
        ]

    def start(self, **prompt: Any) -> tuple[Stepper, Step]:
        trees = self._trees(prompt["chats"])
        states, layout = self._read(prompt["chats"], trees, keep=True)
        last = states[[end - 1 for end in accumulate(layout.sizes)]]
        positions = torch.tensor([tree.next_position for tree in trees], device=self.device)
        stepper = SharedPromptStepper(self._step, layout.kept or {}, layout.sizes, positions)
        return stepper, Step(self.lm_head(last), last)

    def _trees(self, chats: Sequence[ChatPrompt]) -> list[TokenTree]:
        trees = []
        for chat in chats:
            is_picture = chat.ids == self.config.image_token_id
            positions = self.architecture.positions(self.model, chat.ids, is_picture, chat.picture)
            trees.append(TokenTree(chat.ids, is_picture, positions))
        return trees

    def _read(
        self, chats: Sequence[ChatPrompt], trees: Sequence[TokenTree], keep: bool = False
    ) -> tuple[Tensor, Trees]:
        """The last states of all the trees' tokens, end to end."""
        device, both_ways = self.device, self.architecture.picture_attends_both_ways
        pictures = [one.picture if "states" in one.picture else self.encode_images([one.picture])[0] for one in chats]
        ids = torch.tensor([token for tree in trees for token in tree.ids])
        is_picture = torch.cat([F.pad(tree.is_picture, (0, len(tree.ids) - tree.prompt_length)) for tree in trees])
        embeddings = self.decoder.get_input_embeddings()(ids.masked_fill(is_picture, 0).to(device))
        inputs = {}
        if seen := [picture["states"] for picture in pictures if picture["states"].numel()]:  # a description has none
            states, is_picture = torch.cat(seen, dim=1).to(device, embeddings.dtype), is_picture.to(device)
            embeddings = embeddings.masked_scatter(is_picture[:, None], states[0])
            inputs = self.architecture.decoder_inputs(is_picture, states)
        elif torch.is_grad_enabled() and not self.config.freeze_image_encoder:
            # Other processes may have pictures, and wait for this one's share of the tower's gradients.
            trained = [weight for weight in self.tower.parameters() if weight.requires_grad]
            embeddings = embeddings + sum(0 * weight.flatten()[0] for weight in trained)
        depths = torch.tensor([depth for tree in trees for depth in tree.depths]).to(device)
        visible = [tree.visible(both_ways).to(device) for tree in trees]
        layout = Trees(visible, depths.split([len(tree.ids) for tree in trees]), keep)
        positions = torch.cat([tree.positions() for tree in trees], dim=1).to(device)
        return self._decode(embeddings, positions, layout, **inputs), layout

    def _step(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Step:
        states = self._decode(self.decoder.get_input_embeddings()(tokens), positions[None], layout)
        return Step(self.lm_head(states), states)

    def _decode(self, embeddings: Tensor, positions: Tensor, layout: Layout, **inputs: Any) -> Tensor:
        """(tokens, width) and (axes, tokens) give (tokens, width)."""
        return self.decoder(
            inputs_embeds=embeddings[None],
            position_ids=self.architecture.position_ids(positions),
            attention_mask=embeddings.new_empty(1, 1, 0, 0),  # a finished mask, so that none is built
            use_cache=False,
            layout=layout,
            **inputs,
        ).last_hidden_state[0]


def describe(config: Any) -> str:
    tower = "frozen" if config.freeze_image_encoder else "trained"
    return f"{config.sources['policy_model']} ({config.model_type}), with its image tower {tower}"
