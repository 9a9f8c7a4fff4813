"""Keep a language model's answers on disk, so that no question is paid for twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tqdm.auto import tqdm

from visp_trl.storage import DamagedFile, cache_dir, read_json, write_json

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class AnswerCache(NamedTuple):
    """A folder of the package's cache, with a file for each question's hash."""

    folder: str | None
    """None keeps nothing."""
    is_answer: Callable[[Any], bool]
    """Whether a value is worth keeping. A question that got anything else is asked again next time."""

    def answers(
        self,
        questions: Mapping[str, Question],
        ask: Callable[[Sequence[Question]], Iterator[tuple[int, Answer]]],
        title: str,
    ) -> dict[str, Answer]:
        """The answers, by their questions' hashes. `ask` gets those that are not kept, and yields each by its index."""
        files = {key: cache_dir(self.folder, key[:2]) / f"{key}.json" for key in questions} if self.folder else {}
        known = {}
        for key, file in files.items():
            with suppress(FileNotFoundError, DamagedFile):
                if self.is_answer(answer := read_json(file)):
                    known[key] = answer
        if asked := [key for key in questions if key not in known]:
            arriving = ask([questions[key] for key in asked])
            for index, answer in tqdm(arriving, total=len(asked), desc=title, delay=10, leave=False):
                known[asked[index]] = answer
                if files and self.is_answer(answer):
                    write_json(files[asked[index]], answer)
        return known
