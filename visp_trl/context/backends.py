"""The extractors. Each function takes optional weights and a device, and returns an `Extractor`."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoModelForObjectDetection, AutoProcessor

from visp_trl.errors import UserError
from visp_trl.models.kernels import tune_encoder
from visp_trl.models.pretrained import load_weights, loading
from visp_trl.runtime import DTYPES, autocast, resolve_precision
from visp_trl.storage import cache_dir

Extractor = Callable[[Sequence[Image.Image]], Sequence[str | list[str]]]
"""From a batch of images to the text, the caption or the objects' names of each."""

_CAPTION_TOKENS, _PROMPTED_TOKENS = 40, 64
_SHORT_CAPTION = "Describe this image in one short sentence."
# A full stop after a digit may only number a list's item.
_WHOLE_SENTENCES = re.compile(r""".*(?:(?<!\d)[.!?]["'”)]*(?=\s|$)|[。！？])""", re.DOTALL)
_DETR_THRESHOLD = 0.9
_MAX_ASPECT = 8


def easyocr(weights: str | None, device: torch.device) -> Extractor:
    """OCR with EasyOCR. `weights` is a folder with its two English checkpoints."""
    from easyocr import Reader

    reader = Reader(
        ["en"],
        gpu=device.type != "cpu" and str(device),
        model_storage_directory=weights,
        user_network_directory=str(cache_dir("easyocr")),
        download_enabled=weights is None,
        verbose=False,
    )
    if device.type != "cpu":  # EasyOCR wraps both in DataParallel, which would take every visible GPU
        reader.detector, reader.recognizer = reader.detector.module, reader.recognizer.module
    return lambda images: [" ".join(reader.readtext(_for_ocr(image), detail=0, batch_size=16)) for image in images]


def rapidocr(weights: str | None, device: torch.device) -> Extractor:
    """OCR with RapidOCR, which runs on the CPU whatever the device."""
    from rapidocr import RapidOCR

    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads()}
    engine = RapidOCR(params={"Global.log_level": "error"} | threads)
    return lambda images: [" ".join(getattr(engine(_for_ocr(image)), "txts", None) or ()) for image in images]


def blip(weights: str | None, device: torch.device) -> Extractor:
    """Captions with BLIP."""
    from transformers import BlipForConditionalGeneration

    model, processor = _load(BlipForConditionalGeneration, weights or "Salesforce/blip-image-captioning-base", device)
    return lambda images: _decode(processor, _generate(model, processor(images=list(images), return_tensors="pt")))


def smolvlm(weights: str | None, device: torch.device, prompt: str | None = None) -> Extractor:
    """Captions with SmolVLM: a short sentence, or its answer to a `prompt`, which ends at a whole sentence."""
    name, dtype = weights or "HuggingFaceTB/SmolVLM-256M-Instruct", DTYPES[resolve_precision("auto", device)]
    model, processor = _load(AutoModelForImageTextToText, name, device, dtype)
    tune_encoder(model.config.vision_config)
    request = [{"type": "image"}, {"type": "text", "text": prompt or _SHORT_CAPTION}]
    chat = processor.apply_chat_template([{"role": "user", "content": request}], add_generation_prompt=True)
    processor.image_processor.do_image_splitting = False  # tiles cost 17 times as much, for detail a caption omits
    limit = _PROMPTED_TOKENS if prompt else _CAPTION_TOKENS

    def caption(images: Sequence[Image.Image]) -> list[str]:
        inputs = processor(text=[chat] * len(images), images=[[image] for image in images], return_tensors="pt")
        ids = _generate(model, inputs, limit)[:, inputs["input_ids"].shape[1] :]
        has_ended = torch.isin(ids.cpu(), torch.tensor(model.generation_config.eos_token_id or [])).any(1)
        captions = zip(_decode(processor, ids), has_ended, strict=True)
        return [whole_sentences(text) if prompt and not is_whole else text for text, is_whole in captions]

    return caption


def whole_sentences(text: str) -> str:
    """Drop the sentence that a token limit has cut short, unless it is the only one."""
    found = _WHOLE_SENTENCES.match(text)
    return found[0] if found else text


def yolo(weights: str | None, device: torch.device) -> Extractor:
    """Object detection with YOLO."""
    # Unless told otherwise, ultralytics sends analytics, installs packages and replaces PIL's `open`.
    os.environ.update(
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_OFFLINE="true",
        YOLO_CONFIG_DIR=str(cache_dir("ultralytics")),
    )
    open_image, threads = Image.open, torch.get_num_threads()
    try:
        import ultralytics
        from ultralytics.utils.events import events
    finally:
        Image.open = open_image
    ultralytics.settings.update(sync=False)
    events.enabled = False
    model = ultralytics.YOLO(weights or Path(cache_dir("ultralytics"), "yolo11n.pt"))

    def detect(images: Sequence[Image.Image]) -> list[list[str]]:
        # Letterboxing to a square keeps a result independent of the other images' shapes.
        results = model.predict(list(images), verbose=False, rect=False, device=device)
        torch.set_num_threads(threads)
        return [list(dict.fromkeys(result.names[int(label)] for label in result.boxes.cls)) for result in results]

    return detect


def detr(weights: str | None, device: torch.device) -> Extractor:
    """Object detection with DETR."""
    model, processor = _load(AutoModelForObjectDetection, weights or "facebook/detr-resnet-50", device)

    @torch.no_grad()
    def detect(image: Image.Image) -> list[str]:
        outputs = model(**processor(images=image, return_tensors="pt").to(model.device))
        found = processor.post_process_object_detection(outputs, threshold=_DETR_THRESHOLD)[0]
        labels = found["labels"][found["scores"].argsort(descending=True)].tolist()
        return list(dict.fromkeys(model.config.id2label[label] for label in labels))

    # Padding changes DETR's results, and a cached result must not depend on its batch.
    return lambda images: [detect(_pad_strip(image)) for image in images]


def _load(model_class: Any, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    with loading(name):
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    if not hasattr(processor, "image_processor") and not hasattr(processor, "post_process_object_detection"):
        raise UserError(f"`{name}` is not a model that reads images.")
    return load_weights(model_class, name, dtype=dtype).to(device).eval(), processor


def _generate(model: Any, inputs: Any, limit: int = _CAPTION_TOKENS) -> torch.Tensor:
    with torch.no_grad(), autocast(model.device, resolve_precision("auto", model.device)):
        return model.generate(**inputs.to(model.device), max_new_tokens=limit, do_sample=False)


def _decode(processor: Any, ids: torch.Tensor) -> list[str]:
    return [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]


def _pad_strip(image: Image.Image) -> Image.Image:
    """Pad a thin image: the tools scale by the short side, which would make it huge or empty."""
    size = (max(image.width, image.height // _MAX_ASPECT, 32), max(image.height, image.width // _MAX_ASPECT, 32))
    padded = Image.new("RGB", size, "white")
    padded.paste(image)
    return padded


def _for_ocr(image: Image.Image) -> np.ndarray:
    """The image as a BGR array, which is how both OCR libraries read one."""
    return np.ascontiguousarray(np.asarray(_pad_strip(image))[..., ::-1])
