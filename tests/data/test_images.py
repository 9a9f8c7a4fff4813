"""Images are read as a viewer shows them, and are decoded only when needed."""

import io
import pickle
import weakref

import numpy as np
import pytest
from PIL import Image, ImageDraw

from visp_trl.context import extraction
from visp_trl.data import images
from visp_trl.data.images import LazyImage, image_problem, list_images, load_image
from visp_trl.scoring.weighted_sum import WeightedSum


def test_odd_images_are_read_as_a_viewer_shows_them(tmp_path):
    def shown(image, name, **options):
        image.save(tmp_path / name, **options)
        assert image_problem(str(tmp_path / name)) is None
        return load_image(tmp_path / name)

    assert shown(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "cmyk.jpg").getpixel((0, 0)) == pytest.approx(
        (255, 0, 0), abs=2
    )
    assert shown(Image.fromarray(np.full((8, 8), 0x8000, np.uint16)), "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert shown(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), "blue")]}
    assert shown(Image.new("RGB", (8, 8), "red"), "moving.gif", **frames).getpixel((0, 0)) == (255, 0, 0)
    sideways, exif = Image.new("RGB", (4, 2)), Image.Exif()
    sideways.putpixel((0, 0), (255, 255, 255))
    exif[0x0112] = 6  # a viewer turns it clockwise
    upright = shown(sideways, "turned.png", exif=exif)
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 255, 255))


def test_an_oversized_image_is_refused_before_it_is_decoded(tmp_path):
    (tmp_path / "huge.pbm").write_bytes(b"P4 12000 12000 ")
    assert "over the limit of 120 megapixels" in image_problem(str(tmp_path / "huge.pbm"))


@pytest.mark.parametrize(
    "levels",
    [
        np.array([0, 0.2, 1], np.float32),
        np.array([np.nan, 51, 255], np.float32),
        np.array([0, 0.5, 2.5], np.float32),
        np.array([0, 51, 255], np.int32),
        np.array([0, 13107, 65535], np.int32),
        np.array([-1000, -600, 1000], np.int32),
        np.array([0, 2**31 // 5, 2**31 - 1], np.int32),
    ],
    ids=str,
)
def test_a_deep_tiff_runs_from_black_to_white(tmp_path, levels):
    Image.fromarray(levels[None]).save(tmp_path / "deep.tif")
    assert np.asarray(load_image(tmp_path / "deep.tif"))[0, :, 0].tolist() == [0, 51, 255]


def test_damaged_exif_is_ignored_and_a_picture_is_turned_only_once(tmp_path):
    picture, exif = Image.new("RGB", (4, 2), "red"), Image.Exif()
    picture.save(tmp_path / "bad.png", exif=b"Exif\0\0not a TIFF header")
    shown = load_image(tmp_path / "bad.png")
    assert (shown.size, shown.getpixel((0, 0))) == ((4, 2), (255, 0, 0))
    exif[0x0112] = 6
    for name in ("turned.jpg", "turned.tif", "turned.webp"):
        picture.save(tmp_path / name, exif=exif)
        assert load_image(load_image(tmp_path / name)).size == (2, 4), name


def test_a_phones_heic_is_read_upright_and_a_cut_one_is_reported(tmp_path):
    path, exif = tmp_path / "phone.HEIC", Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (96, 64), "red").save(path, exif=exif.tobytes())
    assert image_problem(str(path)) is None and list_images(tmp_path) == [str(path)]
    shown = load_image(path)
    assert shown.size == (64, 96) and shown.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    assert str(path) in image_problem(str(path))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_picture(tmp_path, options):
    path, buffer = tmp_path / "cut.jpg", io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(buffer, "JPEG", **options)
    whole = buffer.getvalue()
    for end in (-1, -2):
        path.write_bytes(whole[:end])
        assert image_problem(str(path)) is None
        assert load_image(path).tobytes() == Image.open(buffer).tobytes()
    at_a_restart = [whole.rindex(b"\xff\xd1")] if "restart_marker_rows" in options else []
    for end in (-8, -300, len(whole) // 2, *at_a_restart):
        path.write_bytes(whole[:end])
        assert "truncated" in image_problem(str(path))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "CMYK", "I;16", "F"])
def test_a_picture_is_converted_alike_in_tiles_and_whole(monkeypatch, mode):
    noise = np.random.default_rng(0).integers(0, 256, (23, 37, 4), np.uint8)
    deep = {"I;16": noise.view(np.uint16)[..., 0], "F": noise[..., 0] * np.linspace(-1, 3, 37, dtype=np.float32)}
    picture = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(noise).convert(mode)
    whole = load_image(picture)
    monkeypatch.setattr(images, "_TILE_SIDE", 8)
    assert load_image(picture) == whole
    monkeypatch.setattr(images, "_LONGEST_SIDE_READ", 13)
    assert load_image(picture) == whole.reduce(3)


def test_only_a_huge_picture_or_a_long_strip_is_read_smaller(tmp_path):
    for size, read in [((8160, 6120),) * 2, ((12000, 9000), (6000, 4500)), ((1, 10**6), (1, 16130))]:
        assert load_image(Image.new("1", size)).size == read
    Image.new("1", (10**6, 2)).save(tmp_path / "strip.png")
    assert (load_image(tmp_path / "strip.png").size, LazyImage(tmp_path / "strip.png").size) == ((16130, 1), (10**6, 2))
    (tmp_path / "longer.pbm").write_bytes(b"P4 100000000 1 ")
    assert "1,000,000 pixels a side" in image_problem(str(tmp_path / "longer.pbm"))


@pytest.fixture
def decoded(monkeypatch):
    """A weak reference to each picture that has been read."""
    references, convert = [], images._rgb

    def noted(*arguments):
        references.append(weakref.ref(picture := convert(*arguments)))
        return picture

    monkeypatch.setattr(images, "_rgb", noted)
    return references


def greys(folder, count, size=(8, 4)):
    for level in range(count):
        Image.new("L", size, level).save(folder / f"{level}.png")
    return [str(folder / f"{level}.png") for level in range(count)]


def test_lazy_pictures_are_decoded_when_read_and_held_one_at_a_time(tmp_path, decoded):
    pictures = [LazyImage(path) for path in greys(tmp_path, 5)]
    assert all(pictures) and not decoded
    assert [np.asarray(picture).mean() for picture in pictures] == [0, 1, 2, 3, 4]
    assert [reference() is not None for reference in decoded] == [False] * 4 + [True]
    assert [picture.size for picture in pictures] == [(8, 4)] * 5 and len(decoded) == 5
    assert Image.blend(pictures[0], pictures[4], 0.5).getpixel((0, 0)) == (2, 2, 2)
    assert pickle.loads(pickle.dumps(pictures[3])).getpixel((0, 0)) == (3, 3, 3)


def test_rewards_hold_no_more_than_the_picture_that_they_are_reading(tmp_path, decoded):
    def held(images, **_):
        return [picture.load() and sum(reference() is not None for reference in decoded) for picture in images]

    rows, texts = [{"image": path} for path in greys(tmp_path, 5)], ["fun"] * 5
    WeightedSum.of(lambda completions, **_: [0] * len(completions)).score(rows, texts, texts, None)
    assert not decoded
    assert WeightedSum.of(held).score(rows, texts, texts, None).total == [1] * 5


def test_a_change_to_a_lazy_picture_stays(tmp_path):
    drawn, shrunk, other = map(LazyImage, greys(tmp_path, 3))
    ImageDraw.Draw(drawn).point((0, 0), "red")
    shrunk.thumbnail((4, 4))
    other.save(io.BytesIO(), "JPEG")
    assert (drawn.getpixel((0, 0)), np.asarray(shrunk).shape) == ((255, 0, 0), (2, 4, 3))


def test_an_extractor_holds_fewer_photos_the_larger_they_are(tmp_path, monkeypatch, decoded):
    held = []

    def extractor(pictures):
        held.append(sum(reference() is not None for reference in decoded))
        return [str(picture.getpixel((0, 0))[0]) for picture in pictures]

    monkeypatch.setattr(extraction, "_build", lambda *_: extractor)
    assert extraction.extract("ocr", "rapidocr", greys(tmp_path, 9), keep=False) == list("012345678")
    assert extraction.extract("ocr", "rapidocr", greys(tmp_path, 3, (4032, 3024)), keep=False) == list("012")
    assert held == [8, 1, 1, 1, 1]
