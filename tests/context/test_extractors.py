"""RapidOCR runs with its real weights. The other tools run in their real libraries, on weights built here."""

import json
import shutil
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from files import read_lines, write_lines
from PIL import Image, ImageDraw, ImageFont
from smoke_runs import SMOKE
from tiny_models import save_tiny_policy

from visp_trl import SarcasmGenerator, UserError, runtime
from visp_trl.context import backends, extraction, specs
from visp_trl.context.extraction import extract, fill_context
from visp_trl.models.pretrained import load_tokenizer
from visp_trl.scoring.weighted_sum import WeightedSum

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
CPU = torch.device("cpu")
COLOURS = [(255, 0, 0), (0, 0, 255)]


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


def extract_from_colours(part, spec):
    """The results for a red and a blue picture, once the network is seen to get those two, in RGB."""
    shown = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            shown.extend(inputs[0].float().mean((2, 3)).argmax(1).tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        results = extract(part, spec, [Image.new("RGB", (40, 40), colour) for colour in COLOURS], CPU)
    assert shown == [0, 2]
    return results


@pytest.mark.slow
def test_a_screenshots_words_reach_the_prompt(run, tmp_path):
    prompts = []

    def spy(completions, **columns):
        prompts.extend(columns["prompts"])
        return [0] * len(completions)

    generator = SarcasmGenerator.from_pretrained(run / "model")
    generator.ranker = WeightedSum.of(spy)
    generator(screenshot(tmp_path / "a.png", "Flight cancelled"), target="the airline")
    assert prompts[0].endswith("OCR text: Flight cancelled")
    assert extract("ocr", "rapidocr", [Image.new("RGBA", (1000, 4))]) == [""]


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_model_keeps_the_extractor_that_prepared_its_data(visp, run, tmp_path):
    rows = [{"image": screenshot(tmp_path / "a.png", "Out of order"), "target": "it", "text": "great"}]
    command = ["prepare", "--data", write_lines(tmp_path / "a.jsonl", rows), "--ocr_extractor", "rapidocr"]
    visp(*command, "--output_dir", tmp_path / "data")
    (config := tmp_path / "config.yaml").write_text((run / "config.yaml").read_text().replace("rapidocr", "easyocr"))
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

    monkeypatch.setattr(backends, "blip", lambda weights, device: widths)
    rows = [{"image": str(tmp_path / f"{width}.png")} for width in range(1, 12)]
    for width, row in enumerate(rows, 1):
        Image.new("RGB", (width, 3)).save(row["image"])
    with pytest.raises(KeyboardInterrupt):
        fill_context(rows, {"caption": "blip:first"}, task=None)
    rows += [{"image": shutil.copy(rows[0]["image"], tmp_path / "copy.png")}, {"image": "never read", "caption": ""}]
    filled = fill_context(rows, {"caption": "blip:first"}, task=None)
    assert [row["caption"] for row in filled] == [*map(str, range(1, 12)), "1", ""]
    assert "ocr" not in filled[0]
    fill_context(rows[:2], {"caption": "blip:second"}, task=None)
    assert batches == [8, 3, 3, 2]


def test_a_result_that_is_not_kept_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "blip", lambda weights, device: lambda images: ["private"])
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    (row,) = fill_context([{"image": Image.new("RGB", (3, 3))}], {"caption": "blip"}, task=None, keep=False)
    assert (row["caption"], list(tmp_path.rglob("*.json"))) == ("private", [])


def test_a_missing_extra_gets_its_install_command(posts, monkeypatch):
    monkeypatch.setattr(specs, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "\.\[easyocr\]"'):
        extract("ocr", "easyocr", [posts[0]["image"]])


@pytest.mark.slow
def test_easyocr(tmp_path, monkeypatch):
    from easyocr import config, craft, utils
    from easyocr.model import vgg_model

    english, finder = config.recognition_models["gen2"]["english_g2"], config.detection_models["craft"]
    detector, reader = craft.CRAFT(), vgg_model.Model(1, 256, 256, len(english["characters"]) + 1)
    with torch.no_grad():
        # One channel carries the ink through the shallowest path of the detector, and the reader says "Z" to it.
        for layer in detector.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.zero_()
                layer.bias.zero_()
                layer.weight[0, 0, layer.kernel_size[0] // 2, layer.kernel_size[1] // 2] = 1
        detector.basenet.slice1[0].weight.neg_()
        detector.upconv4.conv[0].weight[0] = 0
        detector.upconv4.conv[0].weight[0, 64] = 1
        reader.Prediction.bias[english["characters"].index("Z") + 1] = 50
    for entry, model in ((finder, detector), (english, reader)):
        torch.save(
            {f"module.{name}": weight for name, weight in model.state_dict().items()}, tmp_path / entry["filename"]
        )
        monkeypatch.setitem(entry, "md5sum", utils.calculate_md5(tmp_path / entry["filename"]))
    pictures = [Image.new("RGB", (96, 128), "white") for _ in range(3)]
    for picture, tops in zip(pictures, ([10], [], [10, 80]), strict=True):
        for top in tops:
            picture.paste("black", (20, top, 70, top + 24))
    assert extract("ocr", f"easyocr:{tmp_path}", pictures, CPU) == ["Z", "", "Z Z"]


def test_easyocr_keeps_to_the_gpu_that_it_is_given(monkeypatch):
    import easyocr

    reader = mock.Mock()
    networks = reader.detector.module, reader.recognizer.module
    monkeypatch.setattr(easyocr, "Reader", build := mock.Mock(return_value=reader))
    backends.easyocr(None, torch.device("cuda:1"))
    assert (build.call_args.kwargs["gpu"], (reader.detector, reader.recognizer)) == ("cuda:1", networks)
    backends.easyocr(None, CPU)
    assert build.call_args.kwargs["gpu"] is False


@pytest.mark.slow
def test_use_cpu_and_threads_reach_the_extractors(visp, tmp_path, monkeypatch):
    import onnxruntime

    threads, devices, rapidocr, start = [], [], backends.rapidocr, onnxruntime.InferenceSession.__init__

    def start_session(self, *arguments, sess_options, **options):
        threads.append(sess_options.intra_op_num_threads)
        start(self, *arguments, sess_options=sess_options, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", start_session)
    monkeypatch.setattr(backends, "rapidocr", lambda _, device: devices.append(device) or rapidocr(None, device))
    monkeypatch.setattr(runtime, "default_device", lambda: torch.device("cuda"))
    torch.set_num_threads(2)
    machine = ["--use_cpu", "--threads", 1, "--ocr_extractor", "rapidocr"]
    model = ["generate", "--model", save_tiny_policy(tmp_path / "model")]
    for number, command in enumerate([["prepare", "--output_dir"], [*model, "--output"], model]):
        extraction._build.cache_clear()
        row = {"image": screenshot(tmp_path / f"{number}.png", f"Platform {number}"), "target": "it", "text": "great"}
        table = [tmp_path / f"out-{number}", "--data", write_lines(tmp_path / "a.jsonl", [row])]
        visp(*command, *(["--image", row["image"], "--target", "it"] if command is model else table), *machine)
    assert (devices, set(threads)) == ([CPU] * 3, {1})


@pytest.mark.parametrize("damage", [b"", b'"hal', b"\xff\x00", b"null", b"[]"])
def test_a_damaged_entry_of_the_cache_is_made_again(tmp_path, monkeypatch, damage):
    widths = mock.Mock(side_effect=lambda images: [str(image.width) for image in images])
    monkeypatch.setattr(backends, "blip", lambda weights, device: widths)
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    pictures = [Image.new("RGB", (width, 3)) for width in (1, 2)]
    extract("caption", "blip", pictures)
    next(tmp_path.rglob("*.json")).write_bytes(damage)
    assert extract("caption", "blip", pictures) == extract("caption", "blip", pictures) == ["1", "2"]
    assert [len(call.args[0]) for call in widths.call_args_list] == [2, 1]


@pytest.mark.slow
def test_yolo_reports_nothing_installs_nothing_and_leaves_pil_alone(tmp_path):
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
backends.yolo("yolo11n.yaml", torch.device("cpu"))
import ultralytics
model = ultralytics.YOLO("yolo11n.yaml")
model.model.names[7] = "parcel"
model.model.model[-1].cv3[-1][-1].bias.data[7] = 9
model.save("weights.pt")
shown = []
def note(module, inputs):
    if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
        shown.extend(inputs[0].mean((2, 3)).argmax(1).tolist())
torch.nn.modules.module.register_module_forward_pre_hook(note)
pictures = [Image.new("RGB", (40, 40), colour) for colour in {COLOURS}]
assert extract("objects", "yolo:weights.pt", pictures, torch.device("cpu")) == [["parcel"], ["parcel"]]
assert shown[-2:] == [0, 2], shown
assert Image.open is opener and not attempts
assert not (ultralytics.settings["sync"] or ultralytics.utils.AUTOINSTALL or ultralytics.utils.events.events.enabled)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_blip(tmp_path):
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
    assert extract_from_colours("caption", f"blip:{tmp_path}") == [" ".join(["rain"] * 40)] * 2


def test_smolvlm_returns_its_answer_without_the_request(tmp_path):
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
    captions = extract_from_colours("caption", f"smolvlm:{tmp_path}")
    assert captions == [" ".join(["rain"] * 40)] * 2

    # With a prompt it writes more, and the sentence that the limit cuts is dropped.
    with (
        mock.patch.object(backends, "whole_sentences", side_effect=lambda text: f"{len(text.split())} words"),
        mock.patch.object(backends, "_generate", wraps=backends._generate) as generate,
    ):
        assert extract_from_colours("caption", f"smolvlm:{tmp_path}?prompt=fog") == ["64 words"] * 2
    assert processor.decode(generate.call_args.args[1]["input_ids"][0], skip_special_tokens=True).endswith("fog")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A cat naps. It has a 2.5 m tail and", "A cat naps."),
        ('A sign says "Stop." The', 'A sign says "Stop."'),
        ("A kitchen.\n\n1. The counter", "A kitchen."),
        ("A cat naps. It purrs!", "A cat naps. It purrs!"),
        ("A cat that never", "A cat that never"),
    ],
)
def test_a_caption_ends_at_a_whole_sentence(text, kept):
    assert backends.whole_sentences(text) == kept


def test_a_captioners_prompt_is_saved_without_its_local_weights(tmp_path):
    assert specs.shareable("smolvlm:owner/name?prompt=Who? Say: why.") == "smolvlm:owner/name?prompt=Who? Say: why."
    saved = specs.shareable(f"smolvlm:{tmp_path}?prompt=Say: why.")
    assert saved == "smolvlm:<own weights>?prompt=Say: why."
    with pytest.raises(UserError, match=r"--caption_extractor 'smolvlm:WEIGHTS\?prompt=Say: why.'"):
        specs.check_usable("caption", saved)
    for spec, problem in [("blip?prompt=Why", "blip takes no prompt"), ("smolvlm?prompt=", "empty prompt")]:
        with pytest.raises(UserError, match=problem):
            specs.check_name("caption", spec)


def test_detr(tmp_path):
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
    assert extract_from_colours("objects", f"detr:{tmp_path}") == [["cup"], ["cup"]]
    assert extract("objects", f"detr:{tmp_path}", [Image.new("RGB", (900, 2))]) == [["cup"]]
    model.class_labels_classifier.weight.data.zero_()
    model.class_labels_classifier.bias.data = torch.tensor([0.1, 0.8, 0.1]).log()  # below the threshold
    model.save_pretrained(tmp_path)
    assert extract_from_colours("objects", f"detr:{tmp_path}") == [[], []]
