"""From Python, `data` takes a data set and `reward` takes functions."""

import pytest
from datasets import Dataset, DatasetDict
from files import picture
from PIL import Image

from visp_trl import Settings, UserError, load_posts, load_settings
from visp_trl.data.examples import read_examples
from visp_trl.settings.loading import to_yaml


def dataset_of(*answers):
    images = [Image.new("RGB", (8, 8), (40 * answer, 0, 0)) for answer in answers]
    return Dataset.from_dict({"image": images, "prompt": ["Red?"] * len(answers), "completion": answers})


def test_a_data_set_is_named_by_its_content_and_keeps_its_splits_and_pixels():
    source = load_settings(data=DatasetDict(train=dataset_of(1, 2), test=dataset_of(3))).data
    assert source == Settings(data=DatasetDict(train=dataset_of(1, 2), test=dataset_of(3))).data
    assert source != load_settings(data=DatasetDict(train=dataset_of(1, 2), test=dataset_of(4))).data
    rows = [(row["split"], row["text"], Image.open(row["image"]).getpixel((0, 0))[0]) for row in read_examples(source)]
    assert rows == [("train", "1", 40), ("train", "2", 80), ("test", "3", 120)]


def test_its_paths_start_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Dataset.from_dict({"image": [picture(tmp_path / "a.png", 0)], "prompt": ["Why?"]})
    assert list(load_posts(dataset)["train"]["image"]) == [str(tmp_path / "a.png")]


def test_images_inside_its_messages_are_read():
    content = [{"type": "image", "image": Image.new("RGB", (8, 8), "blue")}, {"type": "text", "text": "Why?"}]
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": content}]}])
    (row,) = read_examples(load_settings(data=dataset).data)
    assert Image.open(row["image"]).getpixel((0, 0)) == (0, 0, 255)


def test_rows_that_are_made_as_they_are_read_are_refused():
    for dataset in (dataset_of(1).to_iterable_dataset(), dataset_of(1).with_transform(dict)):
        with pytest.raises(UserError, match="needs all of its rows"):
            load_settings(data=dataset)


def test_functions_are_kept_apart_from_the_specs_that_a_file_holds():
    mixed, alone = load_settings(reward=[len, "length=0.5"]), load_settings(reward=len)
    assert (mixed.reward, mixed.model_copy().reward_functions) == (["length=0.5"], [len])
    assert (alone.reward, alone.reward_functions, load_settings().reward_functions) == ([], [len], [])
    assert to_yaml(mixed) == to_yaml(load_settings(reward=["length=0.5"]))
