"""Time `load_posts` and `visp prepare` on n and on ten times n rows, each with an image of its own."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

# The imports come before the clock, or their fixed cost would flatter the ratio.
_SIDE = """
import json, resource, sys, time
from pathlib import Path
import datasets, imagehash, scipy.fftpack
from visp_trl import load_posts
from visp_trl.preparation.prepare import Preparation, prepare

table, started = sys.argv[1], time.perf_counter()
load_posts(table)
loaded = time.perf_counter()
prepare(Preparation(Path(table + ".prepared"), table))
memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
seconds = {"load_seconds": loaded - started, "prepare_seconds": time.perf_counter() - loaded}
print(json.dumps(seconds | {"peak_memory_gb": memory}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    small = parser.parse_args().rows
    rng, lines, sides = np.random.default_rng(0), [], {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        for index in range(10 * small):
            blotches = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
            blotches.resize((384, 384), Image.Resampling.BILINEAR).save(folder / f"{index}.jpg")
            lines.append(json.dumps({"image": f"{index}.jpg", "target": "it", "text": f"post {index}", "ocr": ""}))
        for rows in (small, 10 * small):
            table = folder / f"{rows}.jsonl"
            table.write_text("\n".join(lines[:rows]))
            environment = os.environ | {"VISP_CACHE": str(folder / f"cache-{rows}")}
            figures = json.loads(subprocess.check_output([sys.executable, "-c", _SIDE, table], env=environment))
            sides[rows] = {key: round(value, 3) for key, value in figures.items()}
    ratios = {f"{key}_ratio": round(sides[10 * small][key] / value, 2) for key, value in sides[small].items()}
    print(json.dumps(ratios | {"rows": sides}))


if __name__ == "__main__":
    main()
