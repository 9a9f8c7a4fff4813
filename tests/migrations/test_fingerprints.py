"""A run knows its described scenes again, whichever Pillow has drawn their cards."""

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from visp_trl.data.descriptions import description_card
from visp_trl.data.images import DESCRIPTION
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.migrations.fingerprints import run_fingerprint


def scenes(description):
    return {"train": [{"image": description_card(description), "text": "Nice."}]}


def test_a_card_counts_by_its_description(tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    recorded, by_bytes = run_fingerprint(scenes("A bus."), None), fingerprint_splits(scenes("A bus."))
    assert run_fingerprint(scenes("A bus."), by_bytes) == by_bytes  # as an earlier release recorded it
    assert run_fingerprint(scenes("A cat."), recorded) not in (recorded, by_bytes)

    (metadata := PngInfo()).add_itxt(DESCRIPTION, "A bus.")
    Image.new("L", (8, 8)).save(description_card("A bus."), pnginfo=metadata)
    assert run_fingerprint(scenes("A bus."), recorded) == recorded


def test_a_users_image_counts_by_its_bytes(tmp_path):
    (image := tmp_path / "descriptions/bus.png").parent.mkdir()
    found = set()
    for shade in (0, 255):
        Image.new("L", (8 + shade, 8), shade).save(image)
        found.add(run_fingerprint({"train": [{"image": str(image)}]}, None))
    assert len(found) == 2
