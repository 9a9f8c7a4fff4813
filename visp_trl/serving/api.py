"""OpenAI's chat completions, through a model's own prompt, image context, ranker and toxicity filter."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from torch import Tensor

from visp_trl.data.rows import Row, with_images
from visp_trl.generation.completions import Completions, Progress, completions_per_row
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidates
from visp_trl.policies.processor import Decoding
from visp_trl.serving.chat_requests import ChatOptions, ChatRequest
from visp_trl.serving.prompts import with_context
from visp_trl.serving.refusals import Refusal
from visp_trl.serving.uploads import Upload, as_files
from visp_trl.serving.work_queue import Client, Job, QueuedEndpoint, WorkQueue

_FILTERED = {"message": {"role": "assistant", "content": ""}, "finish_reason": "content_filter"}


class ChatApi:
    """The routes under /v1, for a model that requests call `name`."""

    def __init__(self, generator: SarcasmGenerator, name: str) -> None:
        self.generator, self.name = generator, name
        self.listing = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "visp-trl"}

    def routes(self, model_queue: WorkQueue) -> list[Route]:
        return [
            Route("/v1/chat/completions", QueuedEndpoint(model_queue, self.prepare), methods=["POST"]),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.retrieve_model),
        ]

    async def list_models(self, _: Request) -> JSONResponse:
        return JSONResponse({"object": "list", "data": [self.listing]})

    async def retrieve_model(self, request: Request) -> JSONResponse:
        self._check_name(request.path_params["name"])
        return JSONResponse(self.listing)

    def prepare(self, body: bytes) -> Job:
        """Make every check that needs no model, so that those refusals wait for no other request."""
        request = ChatRequest.model_validate_json(body)
        self._check_name(request.model or self.name)
        row = request.row(self.generator.processor)
        return partial(self._complete, row, request.uploads(), self._decoding(request), request.options())

    def _check_name(self, name: str) -> None:
        if name.rstrip("/") != self.name.rstrip("/"):
            message = f"This server's model is `{self.name}`, and not `{name}`."
            raise Refusal(message, 404, code="model_not_found", param="model")

    def _decoding(self, options: ChatOptions) -> Decoding:
        """The saved decoding with the request's changes, and with enough completions for its `n`."""
        method = None if options.temperature is None else "sample" if options.temperature else "greedy"
        if method is None and options.n > 1 and self.generator.processor.decoding.method == "greedy":
            method = "sample"  # as OpenAI does, since greedy decoding has one answer
        changes = options.model_dump(include={"k", "top_k", "length", "strength"})
        decoding = self.generator.decoding(decoding=method, temperature=options.temperature or None, **changes)
        decoding.check_controls(self.generator.processor.controls)
        several = [name for name in ("n", "k") if (getattr(options, name) or 1) > 1]
        idle = {"greedy": several, "beam": ["top_k"] if options.top_k else []}.get(decoding.method)
        if idle:
            message = f"`{idle[0]}` has no effect on {decoding.method} decoding. Give a `temperature` above 0."
            raise Refusal(message, param=idle[0])
        return replace(decoding, k=max(decoding.k, options.n))

    def _complete(
        self, row: Row, uploads: list[Upload], decoding: Decoding, options: ChatOptions, client: Client
    ) -> dict[str, Any] | None:
        generator, reply = self.generator, _Reply(self.name, client)
        is_live = options.stream and self._keeps_every_completion(decoding)

        def on_progress(progress: Progress) -> None:
            client.check_is_waiting()
            (reply.prompt_tokens,) = progress.prompt_lengths
            if is_live and progress.ids is not None:
                reply.stream_texts(self._texts_so_far(progress.ids))

        with as_files(uploads) as images:
            rows, completions = generator.generate(
                [with_context(with_images(row, images), generator)],
                decoding,
                secrets.randbits(32) if options.seed is None else options.seed,
                max_new_tokens=options.max_tokens,
                on_progress=on_progress,
            )
            client.check_is_waiting()
            (candidates,) = generator.select(rows, completions)
        choices, reply.completion_tokens = self._choices(candidates, completions, options.n)
        if not options.stream:
            return reply.whole(choices)
        reply.end_stream(choices, options.stream_options.include_usage)
        return None

    def _keeps_every_completion(self, decoding: Decoding) -> bool:
        """Whether no filter, ranker or parser can withdraw any of a completion, so that it may be sent as it grows."""
        is_ranked = self.generator.ranker is not None and completions_per_row(decoding) > 1
        return self.generator.toxicity_filter is None and not (is_ranked or self.generator.processor.drops_thoughts)

    def _texts_so_far(self, ids: Tensor) -> list[str]:
        processor = self.generator.processor
        ends = processor.end_token_ids()
        texts = processor.decode([list(takewhile(lambda token: token not in ends, tokens)) for tokens in ids.tolist()])
        return [text.rstrip("\ufffd").rstrip() for text in texts]  # it stands for a character that lacks its last bytes

    def _choices(self, candidates: Candidates, completions: Completions, n: int) -> tuple[list[dict[str, Any]], int]:
        """The best n candidates as OpenAI's `choices`, and the count of their tokens."""
        by_text: dict[str, list[list[int]]] = {}  # equal texts may differ in tokens, as after a dropped thought
        for text, ids in zip(completions.texts, completions.ids, strict=True):
            by_text.setdefault(text, []).append(ids)
        best = [(candidate, by_text[candidate.text].pop(0)) for candidate in candidates[:n]]
        ends = self.generator.processor.end_token_ids()
        choices: list[dict[str, Any]] = [
            {
                "message": {"role": "assistant", "content": candidate.text},
                "finish_reason": "stop" if ids[-1] in ends else "length",
                "score": candidate.score,
                "rewards": candidate.rewards,
            }
            for candidate, ids in best
        ]
        choices += [_FILTERED] * (n - len(choices))
        tokens = sum(len(ids) for _, ids in best)
        return [{"index": index, "logprobs": None} | choice for index, choice in enumerate(choices)], tokens


@dataclass
class _Reply:
    """One answer in OpenAI's form: whole, or as a stream of chunks."""

    model: str
    client: Client
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))
    streamed: dict[int, str] = field(default_factory=dict)
    """What has been sent of each choice, by its index."""
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def whole(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._object("chat.completion", choices=choices, usage=self.usage)

    def stream_texts(self, texts: Sequence[str]) -> None:
        """Send what each choice has gained."""
        for index, text in enumerate(texts):
            sent = self.streamed.get(index)
            if sent is None or (text != sent and text.startswith(sent)):
                delta = {"role": "assistant"} if sent is None else {}
                self._chunk(
                    [{"index": index, "delta": delta | {"content": text[len(sent or "") :]}, "finish_reason": None}]
                )
                self.streamed[index] = text

    def end_stream(self, choices: list[dict[str, Any]], include_usage: bool) -> None:
        self.stream_texts([choice["message"]["content"] for choice in choices])
        for choice in choices:
            self._chunk([{name: value for name, value in choice.items() if name != "message"} | {"delta": {}}])
        if include_usage:
            self._chunk([], usage=self.usage)

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> None:
        self.client.send(self._object("chat.completion.chunk", choices=choices, **more))

    def _object(self, kind: str, **content: Any) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, **content}
