"""RapidOCR runs with its real weights. The other tools run in their real libraries, on weights built here."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import SMOKE, read_lines, write_lines
from PIL import Image, ImageDraw, ImageFont

from visp_trl import SarcasmGenerator, UserError
from visp_trl.context import backends, extraction, specs
from visp_trl.context.extraction import extract, fill_context
from visp_trl.models.pretrained import load_tokenizer
from visp_trl.scoring.mix import RewardMix

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("the tests have no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    extraction._build.cache_clear()
    yield
    assert not attempts


def screenshot(path, text):
    image = Image.new("RGB", (420, 120), "white")
    ImageDraw.Draw(image).text((20, 40), text, fill="black", font=ImageFont.load_default(36))
    image.save(path)
    return str(path)


def test_a_screenshots_words_reach_the_prompt(run, tmp_path):
    prompts = []

    def spy(completions, **columns):
        prompts.extend(columns["prompts"])
        return [0] * len(completions)

    generator = SarcasmGenerator.from_pretrained(run / "model")
    generator.ranker = RewardMix.of(spy)
    generator(screenshot(tmp_path / "a.png", "Flight cancelled"), target="the airline")
    assert prompts[0].endswith("OCR text: Flight cancelled")
    assert extract("ocr", "rapidocr", [Image.new("RGBA", (1000, 4))]) == [""]


def test_with_local_weights_nothing_tries_the_network(visp, posts, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    rows = [
        {"image": screenshot(tmp_path / f"{n}.png", f"Gate {n}"), "target": "it", "text": posts[n]["text"]}
        for n in range(3)
    ]
    (reward := tmp_path / "reward.py").write_text("def reward(ocr, **_):\n    return [len(text) for text in ocr]")
    command = [*SMOKE, "--data", write_lines(tmp_path / "bare.jsonl", rows), "--reward", reward, "--use_peft"]
    visp(*command, "--output_dir", tmp_path / "run")
    assert read_lines(tmp_path / "run/samples.jsonl")[0]["candidates"][0]["reward"] == len("Gate 0")


def test_the_model_keeps_the_extractor_that_prepared_its_data(visp, run, tmp_path):
    rows = [{"image": screenshot(tmp_path / "a.png", "Out of order"), "target": "it", "text": "great"}]
    command = ["prepare", "--data", write_lines(tmp_path / "a.jsonl", rows), "--ocr_extractor", "rapidocr"]
    visp(*command, "--output_dir", tmp_path / "data")
    (config := tmp_path / "config.yaml").write_text((run / "config.yaml").read_text().replace("rapidocr", "null"))
    command = ["train", "--config", config, "--data", tmp_path / "data", "--reward", run / "reward"]
    visp(*command, "--output_dir", tmp_path / "run")
    assert json.loads((tmp_path / "run/model/visp_processor.json").read_text())["extractors"] == {"ocr": "rapidocr"}


def test_extraction_is_batched_cached_by_content_and_resumes(tmp_path, monkeypatch):
    batches = []

    def widths(images):
        batches.append(len(images))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return [str(image.width) for image in images]

    monkeypatch.setattr(backends, "blip", lambda weights: widths)
    rows = [{"image": str(tmp_path / f"{width}.png")} for width in range(1, 12)]
    for width, row in enumerate(rows, 1):
        Image.new("RGB", (width, 3)).save(row["image"])
    with pytest.raises(KeyboardInterrupt):
        fill_context(rows, {"caption": "blip:first"})
    rows += [{"image": shutil.copy(rows[0]["image"], tmp_path / "copy.png")}, {"image": "never read", "caption": ""}]
    filled = fill_context(rows, {"caption": "blip:first"})
    assert [row["caption"] for row in filled] == [*map(str, range(1, 12)), "1", ""]
    assert "ocr" not in filled[0]
    fill_context(rows[:2], {"caption": "blip:second"})
    assert batches == [8, 3, 3, 2]


def test_a_missing_extra_gets_its_install_command(posts, monkeypatch):
    monkeypatch.setattr(specs, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "\.\[easyocr\]"'):
        extract("ocr", "easyocr", [posts[0]["image"]])


def test_easyocr(tmp_path, monkeypatch):
    from easyocr import config, craft, utils
    from easyocr.model import vgg_model

    english, finder = config.recognition_models["gen2"]["english_g2"], config.detection_models["craft"]
    detector, reader = craft.CRAFT(), vgg_model.Model(1, 256, 256, len(english["characters"]) + 1)
    with torch.no_grad():  # one sees text everywhere, and the other reads it as "Z"
        detector.conv_cls[-1].weight.zero_()
        detector.conv_cls[-1].bias.fill_(1)
        reader.Prediction.bias[english["characters"].index("Z") + 1] = 50
    for entry, model in ((finder, detector), (english, reader)):
        torch.save(
            {f"module.{name}": weight for name, weight in model.state_dict().items()}, tmp_path / entry["filename"]
        )
        monkeypatch.setitem(entry, "md5sum", utils.calculate_md5(tmp_path / entry["filename"]))
    assert extract("ocr", f"easyocr:{tmp_path}", [Image.new("RGB", (96, 48))]) == ["Z"]


def test_yolo_reports_nothing_installs_nothing_and_leaves_pil_alone(tmp_path, posts):
    code = f"""
import socket, torch
from PIL import Image
from visp_trl.context import backends
from visp_trl.context.extraction import extract

def refuse(*_, **__):
    attempts.append(1)
    raise OSError
attempts, opener = [], Image.open
socket.socket.connect = socket.getaddrinfo = refuse
backends.yolo("yolo11n.yaml")
import ultralytics
model = ultralytics.YOLO("yolo11n.yaml")
model.model.names[7] = "parcel"
model.model.model[-1].cv3[-1][-1].bias.data[7] = 9
model.save("weights.pt")
assert extract("objects", "yolo:weights.pt", {[row["image"] for row in posts[:2]]}) == [["parcel"], ["parcel"]]
assert Image.open is opener and not attempts
assert not (ultralytics.settings["sync"] or ultralytics.utils.AUTOINSTALL or ultralytics.utils.events.events.enabled)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_blip(tmp_path, posts):
    tokenizer = load_tokenizer("tiny:bert")
    text = SMALL | {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "sep_token_id": 2}
    model = transformers.BlipForConditionalGeneration(
        transformers.BlipConfig(text_config=text, vision_config=SMALL | {"image_size": 32})
    )
    model.text_decoder.cls.predictions.bias.data[tokenizer.convert_tokens_to_ids("rain")] = 50
    model.save_pretrained(tmp_path)
    transformers.BlipProcessor(
        transformers.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer
    ).save_pretrained(tmp_path)
    assert extract("caption", f"blip:{tmp_path}", [row["image"] for row in posts[:2]]) == [" ".join(["rain"] * 40)] * 2


def test_smolvlm_returns_its_answer_without_the_request(tmp_path, posts):
    tokenizer = load_tokenizer("tiny:bert")
    tokenizer.split_special_tokens = False
    pictures = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = "<image>{{ messages[0].content[1].text }}"
    processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=1, chat_template=template)
    config = transformers.Idefics3Config(
        text_config=SMALL | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 1},
        vision_config=SMALL | {"image_size": 32, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=1,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.generation_config.sequence_bias = [[[tokenizer.convert_tokens_to_ids("rain")], 50.0]]
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    captions = extract("caption", f"smolvlm:{tmp_path}", [row["image"] for row in posts[:2]])
    assert captions == [" ".join(["rain"] * 40)] * 2


def test_detr(tmp_path, posts):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, id2label={0: "cat", 1: "cup"}, **sizes)
    )
    model.class_labels_classifier.bias.data[1] = 50
    model.save_pretrained(tmp_path)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(tmp_path)
    assert extract("objects", f"detr:{tmp_path}", [posts[0]["image"], Image.new("RGB", (900, 2))]) == [["cup"], ["cup"]]
