"""DIP, the paper's sarcasm detector, learns incongruity and scores as a reward."""

import json
import random
from statistics import NormalDist, fmean, pstdev

import pytest
import torch
from files import picture, write_lines
from PIL import Image
from pytest import approx
from tiny_trainers import QUIET
from torch.testing import assert_close

from visp_trl import DIPModel, DIPProcessor, DIPTrainer, DIPTrainingConfig, UserError, load_settings
from visp_trl.data.splits import Splits
from visp_trl.preparation.loading import to_dataset
from visp_trl.sarcasm.dip.data import load_labelled, without_posts
from visp_trl.sarcasm.dip.layers import CosineBanks
from visp_trl.sarcasm.dip.metrics import classification_metrics, detector_metrics
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.sarcasm.dip.stage import load_detector_data

TOWERS = ("tiny:bert", "tiny:vit")


def labelled_in(source, images=None, borrow_missing_images=False, held_out=()):
    flags = {"reward_data": source, "reward_images": images, "dip_borrow_missing_images": borrow_missing_images}
    return load_labelled(load_settings("smoke", **flags), held_out)


def mismatched_posts(folder, count, seed):
    """Sarcastic when the words and the picture disagree, so neither side alone tells."""
    chance, rows = random.Random(seed), []
    for index in range(count):
        bright, happy = index % 2, index // 2 % 2
        Image.new("RGB", (64, 64), tuple(chance.randint(0, 60) + 190 * bright for _ in range(3))).save(
            path := folder / f"{seed}-{index}.png"
        )
        text = ["i hate this", "i love this"][happy] + chance.choice(["", " day", " so much"])
        rows.append({"image": str(path), "text": text, "label": int(bright != happy)})
    return to_dataset(rows, ["image", "text", "label"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dip")
    torch.manual_seed(0)
    rates = {"learning_rate": 2e-3, "head_learning_rate": 5e-3}
    trainer = DIPTrainer(
        DIPModel.from_parts(*TOWERS),
        DIPTrainingConfig(str(folder), max_steps=200, per_device_train_batch_size=16, **rates, **QUIET),
        processing_class=DIPProcessor.from_parts(*TOWERS),
        train_dataset=mismatched_posts(folder, 48, 0),
        eval_dataset=mismatched_posts(folder, 24, 1),
    )
    trainer.train()
    trainer.model.eval()
    return trainer


@pytest.mark.slow
def test_it_learns_incongruity_between_picture_and_words(trained):
    assert trained.validation_metrics(trained.eval_dataset)["accuracy"] == 1
    assert {group["initial_lr"] for group in trained.optimizer.param_groups} == {2e-3, 5e-3}


@pytest.mark.slow
def test_the_lexicon_teaches_word_polarities(trained):
    inputs = trained.processing_class.encode_texts(["I LOVE this", "i hate"], with_polarities=True)
    assert inputs.pop("word_polarities").tolist() == [approx([0, 0, 0.8, 0, 0]), approx([0, 0, -0.675, 0, 0])]
    polarities = trained.model.sentiment(trained.model.text_tower(**inputs)[0])[1]
    assert polarities[0, 2] > 0.4 > -0.4 > polarities[1, 2]


@pytest.mark.slow
def test_a_score_ignores_its_batch_and_survives_saving(trained, posts, tmp_path):
    texts, images = ["", "i love this", "what a day " * 80], [row["image"] for row in posts[:3]]
    model, processor = trained.model, trained.processing_class
    together = model(**processor(texts, images)).logits.tolist()
    assert [
        model(**processor([text], [image])).logits.item() for text, image in zip(texts, images, strict=True)
    ] == approx(together, abs=1e-4)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = DIPModel.from_pretrained(tmp_path)
    assert loaded.banks.seen.sum() == 200 * 16
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    # Weights mapped from a file are aligned differently, which moves the last bits of a sum on some CPUs.
    assert loaded(**DIPProcessor.from_pretrained(tmp_path)(texts, images)).logits.tolist() == approx(together, abs=1e-5)


@pytest.mark.slow
def test_each_image_and_each_pair_is_computed_once(trained, posts):
    reward = DIPReward(trained.model, trained.processing_class)
    first, second = (Image.open(row["image"]) for row in posts[:2])
    texts, images = ["a", "love it all", "a", "a"], [first, first, first, second]
    expected = trained.model(**trained.processing_class(texts, images)).logits.sigmoid().tolist()
    sizes = []
    towers = (trained.model.image_tower, trained.model.text_tower)
    hooks = [tower.register_forward_hook(lambda _, __, out: sizes.append(len(out[0]))) for tower in towers]
    assert reward(completions=texts, images=images) == approx(expected, abs=1e-5)
    assert sizes == [2, 3]
    for hook in hooks:
        hook.remove()


def test_training_on_a_batch_of_one_is_finite(posts):
    model, processor = DIPModel.from_parts(*TOWERS).train(), DIPProcessor.from_parts(*TOWERS)
    inputs = processor.encode_texts(["lovely"], with_polarities=True)
    for label in (0, 1, 0, 1, 0):
        model(
            **inputs, pixel_values=processor.encode_images([posts[0]["image"]]), labels=torch.tensor([label])
        ).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_banks_fit_gaussians_to_the_latest_cosines():
    banks = CosineBanks(3)
    assert banks(torch.tensor([0.3])).item() == 0
    banks.remember(torch.tensor([-1.0, 0.1, 0.5, -0.2]), torch.tensor([0, 0, 0, 1]))
    banks.remember(torch.tensor([0.9, 0.4]), torch.tensor([0, 1]))
    plain, sarcastic = (NormalDist(fmean(values), pstdev(values)) for values in ([0.1, 0.5, 0.9], [-0.2, 0.4]))
    assert banks(torch.tensor([0.3])).item() == approx(sarcastic.pdf(0.3) - plain.pdf(0.3), abs=1e-5)


def test_metrics_by_hand_and_a_detector_that_only_sees_pictures():
    assert classification_metrics([1, 1, 1, 0], [0.9, 0.6, 0.1, 0.2]) == {
        "accuracy": 0.75,
        "f1": 0.8,
        "majority_accuracy": 0.75,
    }
    rows = [{"image": "real", "text": "s", "label": 1}, {"image": "blank", "text": "p", "label": 0}]
    figures = detector_metrics(lambda texts, images: [float(image == "real") for image in images], rows, 0)
    assert (figures["accuracy"], figures["same_image_ranking"]) == (1, 0.5)


@pytest.fixture
def mmsd(tmp_path):
    """MMSD2.0's layout, with the images of two posts only."""
    (tmp_path / "images").mkdir()
    for split, first in (("train", 0), ("valid", 10), ("test", 20)):
        rows = [
            {"image_id": 840006160660983801 + first + n, "text": f"it 's post {first + n} .", "label": n % 2}
            for n in range(6)
        ]
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    for name in (840006160660983801, 840006160660983802):
        picture(tmp_path / "images" / f"{name}.jpg", name)
    return tmp_path


def test_a_missing_image_is_an_error_unless_it_is_borrowed(mmsd, caplog):
    with pytest.raises(UserError, match=r"(?s)16 of 18 posts.*--dip_borrow_missing_images"):
        labelled_in(mmsd, mmsd / "images")
    splits = labelled_in(mmsd, mmsd / "images", borrow_missing_images=True)
    assert "16 of the detector's 18 posts" in caplog.text
    assert [row["borrowed"] for row in splits.train] == [False, False, True, True, True, True]
    assert splits["validation"][0]["id"] == "840006160660983811"
    assert len({row["image"] for row in splits.test}) == 2


def test_held_out_posts_are_removed_by_id_and_by_text(mmsd):
    train = labelled_in(mmsd, mmsd / "images", borrow_missing_images=True)["train"]
    held_out = [
        {"id": "840006160660983801", "text": "other words"},
        {"id": "x", "text": "It's post 3! #mondays # ugh emoji_12"},
        {"id": "y", "text": "more words", "source_ids": ["840006160660983806"]},
    ]
    assert [row["text"].split()[3] for row in without_posts(train, held_out)] == ["1", "2", "4"]


def test_no_held_out_picture_is_borrowed(mmsd):
    images = mmsd / "images"
    picture(images / "840006160660983821.jpg", 1)  # that of the detector's own first test post
    picture(images / "resized.jpg", 2, size=200)
    held_out = [{"id": "a", "text": "other words", "image": str(mmsd / picture(mmsd / "original.png", 2))}]
    splits = labelled_in(mmsd, images, borrow_missing_images=True, held_out=held_out)
    lent = {row["image"] for split in splits.values() for row in split if row["borrowed"]}
    assert lent == {str(images / "840006160660983801.jpg"), str(images / "840006160660983802.jpg")}


def test_dip_is_not_calibrated_on_the_generators_test_posts(mmsd):
    flags = {"reward_data": mmsd, "reward_images": mmsd / "images", "dip_borrow_missing_images": True}
    posts = Splits([], [{"id": "a", "text": "it's post 1"}], [{"id": "b", "text": "It's post 12!"}])
    labelled = load_detector_data(load_settings("smoke", **flags, dip_calibrate=True), posts)
    numbers = {name: [int(row["text"].split()[3]) for row in labelled[name]] for name in ("train", "validation")}
    assert numbers == {"train": [0, 2, 3, 4, 5], "validation": [10, 11, 13, 14, 15]}


def test_labels_are_read_by_their_meaning(posts, tmp_path):
    sarcastic = ["Y", "yes", "TRUE", True, 1.0, "1", "Sarcastic", "irony", "is_sarcastic"]
    plain = ["N", "no", False, "0.0", "plain", "not sarcastic", "not_sarcastic", "Non-Sarcastic", "non_irony"]

    def read(labels):
        rows = [{"image": posts[0]["image"], "text": "it", "label": label, "split": "train"} for label in labels]
        return [row["label"] for row in labelled_in(write_lines(tmp_path / "labels.jsonl", rows)).train]

    assert read(sarcastic + plain) == [1] * 9 + [0] * 9
    with pytest.raises(UserError, match="4 of 4 rows"):
        read(["LABEL_1", "positive", -1, "2"])


def test_train_dip_then_score(visp, refused, mmsd, posts, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    held_out = write_lines(work / "posts.jsonl", [posts[0] | {"text": "it's post 2", "split": "test"}])
    flags = ["train-dip", "--config", "smoke", "--reward_data", mmsd, "--reward_images", mmsd / "images"]
    flags += ["--output_dir", work / "run"]
    assert "have no image" in refused(*flags)
    printed = visp(*flags, "--dip_borrow_missing_images", "--data", held_out)
    assert "Training DIP on 5 posts" in printed.err
    assert "text-side figure" in printed.out
    score = json.loads(visp("score", "--reward", work / "run", "--data", held_out).out)
    expected = DIPReward.from_pretrained(work / "run/reward", torch.device("cpu"), "no").score(
        ["it's post 2"], [posts[0]["image"]]
    )
    assert score == {"id": posts[0]["id"], "score": approx(expected[0])}


def test_calibration_makes_the_mean_score_the_share_of_sarcastic_posts(posts, tmp_path):
    rows = [{"image": row["image"], "text": row["text"], "label": int(at < 2)} for at, row in enumerate(posts[:10])]
    dataset = to_dataset(rows, ["image", "text", "label"])

    def mean_score(calibrate):
        torch.manual_seed(0)
        trainer = DIPTrainer(
            DIPModel.from_parts(*TOWERS),
            DIPTrainingConfig(str(tmp_path), max_steps=1, calibrate=calibrate, **QUIET),
            processing_class=DIPProcessor.from_parts(*TOWERS),
            train_dataset=dataset,
            eval_dataset=dataset,
        )
        trainer.train()
        trainer.save_model()
        saved = DIPReward.from_pretrained(tmp_path, torch.device("cpu"), "no")
        return sum(saved.score([row["text"] for row in rows], [row["image"] for row in rows])) / len(rows)

    assert mean_score(calibrate=False) > 0.3
    assert mean_score(calibrate=True) == approx(0.2, abs=1e-4)


def test_a_saved_detector_finds_the_image_states_that_its_training_cached(tmp_path):
    new = DIPReward(DIPModel.from_parts(*TOWERS, freeze_image_tower=True), DIPProcessor.from_parts(*TOWERS))
    new.save_pretrained(tmp_path)
    saved = DIPReward.from_pretrained(tmp_path, torch.device("cpu"), "no")
    new.cache_images()
    saved.cache_images()
    assert saved.cache.store.folder == new.cache.store.folder
