"""Keep the tests offline and apart from one another, and give them a finished run and the command line."""

import os
import tempfile

# Before any Hugging Face library is imported: the tests use no network, and none of the user's caches or tokens.
_HOME = tempfile.TemporaryDirectory(prefix="visp-tests-")
os.environ.update(VISP_CACHE=f"{_HOME.name}/visp", HF_HOME=f"{_HOME.name}/hf", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_XET="1", TOKENIZERS_PARALLELISM="false")
os.environ["OMP_WAIT_POLICY"] = "passive"  # a spinning thread would slow the other worker
os.environ.pop("HF_TOKEN", None)

import gc  # noqa: E402
import logging  # noqa: E402
import signal  # noqa: E402
from collections import defaultdict  # noqa: E402
from functools import cache  # noqa: E402
from statistics import fmean  # noqa: E402
from unittest import mock  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from fake_hub import hub  # noqa: E402, F401
from files import ROOT, read_lines, write_lines  # noqa: E402
from hypothesis import settings  # noqa: E402
from smoke_runs import SMOKE  # noqa: E402

from visp_trl import load_posts  # noqa: E402
from visp_trl.cli import main  # noqa: E402
from visp_trl.data import images  # noqa: E402
from visp_trl.data.demo import demo_folder  # noqa: E402
from visp_trl.sarcasm import similar_jokes, synthetic  # noqa: E402
from visp_trl.storage import cache_dir  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Workers take the files with the largest share of slow tests first, so that none ends long after the other."""
    if hasattr(config, "workerinput"):
        are_slow = defaultdict(list)
        for item in items:
            are_slow[item.path].append(item.get_closest_marker("slow") is not None)
        share = {path: fmean(marks) for path, marks in are_slow.items()}
        items.sort(key=lambda item: -share[item.path])


def pytest_collection_finish():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    gc.freeze()  # as below, for the session's fixtures, which come before a module's


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every stage ends with a garbage collection, which would walk through all that has been imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_collections_in_children():
    """See the sitecustomize.py in that folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def demo_pictures_decoded_once():
    """They never change, and every run reads each several times. Any other picture is decoded at each reading."""
    demo, decode, remembered = cache_dir("demo"), images._decode, cache(images._decode)

    def decode_or_recall(path, **options):
        return remembered(path).copy() if path.is_relative_to(demo) else decode(path, **options)

    with mock.patch.object(images, "_decode", decode_or_recall):
        yield


@pytest.fixture(autouse=True)
def plots_with_fixed_margins():
    """Fitting the margins is most of a plot's time. Fixtures of a wider scope, such as `run`, still fit theirs."""
    with mock.patch("matplotlib.figure.Figure.get_layout_engine", lambda _: None):
        yield


@pytest.fixture(autouse=True)
def isolated():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logger = logging.getLogger("visp_trl")
    logger.handlers, logger.propagate = [], True
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session", autouse=True)
def small_written_sets(tmp_path_factory):
    """The presets' runs get a few lines of each."""
    folder = tmp_path_factory.mktemp("written")
    for path in synthetic.FOLDER.glob("*.jsonl"):
        lines = read_lines(path)
        write_lines(folder / path.name, lines[14:18] + lines[-8:] if path.stem == "scenes" else lines[:10])
    (folder / "witty.txt").write_text("\n\n".join((synthetic.FOLDER / "witty.txt").read_text().split("\n\n")[:12]))
    (folder / "jokes.txt").write_text("S: A cat.\n- Lazy cat.\n\nS: A bus.\n- Late bus.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "FOLDER", folder)
        patch.setattr(similar_jokes, "SENTENCE_MODEL", "tiny:bert")
        yield


@pytest.fixture(scope="session")
def posts():
    """The demo set's training posts, one scene after another."""
    rows = list(load_posts(demo_folder() / "posts.jsonl")["train"])
    return [row for start in range(12) for row in rows[start::12]]


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished smoke run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    main([*SMOKE, "--output_dir", str(folder)])
    return folder


@pytest.fixture
def visp(capsys):
    """Run a command, and return what it printed."""

    def call(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return call


@pytest.fixture
def refused(visp, capsys):
    """Run a command that must fail cleanly, and return its message."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            visp(*arguments)
        assert stop.value.code == 2
        log = capsys.readouterr().err
        assert "Traceback" not in log
        return log[log.rindex("error: ") :]

    return call
