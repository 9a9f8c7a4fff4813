"""METEOR 1.5, by the Java program that comes with pycocoevalcap."""

import shutil
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pycocoevalcap.meteor import meteor

from visp_trl.data.text import is_latin, words
from visp_trl.errors import UserError
from visp_trl.evaluation.statistics import MetricStats, mean, needing

_INSTALL = "Install a Java runtime, such as Debian's default-jre-headless."
# The program reads its own numbers back by the machine's locale, and fails where that has decimal commas.
# pycocoevalcap's wrapper takes no options for Java, and hangs once the program has failed.
_LOCALE = ["-Duser.language=en", "-Duser.language.format=en", "-Duser.country=US", "-Duser.country.format=US"]
_JAVA_OPTIONS = ["-Xmx2G", "-Dfile.encoding=UTF-8", *_LOCALE]


class MeteorScorer:
    """Keeps one Java process, which scores each system against the same references."""

    implementation = "METEOR 1.5 from pycocoevalcap, as the mean over examples; its stems and synonyms are English"

    def __init__(self, references: Sequence[str]) -> None:
        if not shutil.which("java"):
            raise UserError(f"METEOR needs Java. {_INSTALL}")
        self.references = [_spelled(text) for text in references]
        self.process = subprocess.Popen(
            ["java", *_JAVA_OPTIONS, "-jar", meteor.METEOR_JAR, "-", "-", "-stdio", "-l", "en", "-norm"],
            cwd=Path(meteor.__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        weakref.finalize(self, _stop, self.process)
        self._scores(["ready"], ["ready"])  # a Java that cannot run it is found now, and METEOR is listed as missing

    def __call__(self, texts: Sequence[str]) -> dict[str, MetricStats]:
        scores = self._scores([_spelled(text) for text in texts], self.references)
        return {"meteor": needing(mean(scores, 100), [bool(reference) for reference in self.references])}

    def _scores(self, texts: Sequence[str], references: Sequence[str]) -> list[float]:
        try:
            pairs = zip(references, texts, strict=True)
            statistics = [self._ask(f"SCORE ||| {reference} ||| {text}", 1)[0] for reference, text in pairs]
            # The last answer is that of the whole set.
            return [float(score) for score in self._ask(" ||| ".join(["EVAL", *statistics]), len(texts) + 1)[:-1]]
        except (OSError, ValueError):
            raise UserError(f"Java stopped while running METEOR, which needs 2 GB of memory. {_INSTALL}") from None

    def _ask(self, line: str, answers: int) -> list[str]:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        return [self.process.stdout.readline().strip() for _ in range(answers)]


def _spelled(text: str) -> str:
    """Spell each word of another script as a code that matches only itself. METEOR would cut it into letters."""
    return " ".join(
        word if is_latin(word) else "".join(f"u{ord(character)}" for character in word) for word in words(text)
    )


def _stop(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
