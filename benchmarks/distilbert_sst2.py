"""Score one int8 DistilBERT file on SST-2, in ONNX Runtime's default mode and in exact8, a sentence at a time.

The first run downloads and exports the model, and quantizes it with ONNX Runtime's `quantize_dynamic`, per channel.
"""

import argparse
from pathlib import Path

import numpy as np
from peers import onnxruntime_session
from timing import cpu_name, print_header, print_row
from workloads import model_path, tokenize

import exact8
from exact8.runtime import resolve_threads


def read_examples(path: Path) -> tuple[list[str], np.ndarray]:
    header, *rows = [line.split("\t") for line in path.read_text(encoding="utf-8").rstrip().splitlines()] or [[]]
    if header != ["sentence", "label"] or not rows or any(row[1:] not in (["0"], ["1"]) for row in rows):
        raise ValueError("expected the columns `sentence` and `label`, with labels of 0 and 1")
    return [sentence for sentence, _ in rows], np.array([int(label) for _, label in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tsv", type=Path, help="SST-2's dev.tsv, from GLUE")
    path = parser.parse_args().tsv
    try:
        sentences, labels = read_examples(path)
    except (OSError, ValueError) as error:
        parser.error(f"{path}: {error}")

    feeds = [tokenize("distilbert", [sentence]) for sentence in sentences]
    quantized, threads = model_path("distilbert", "dynamic"), resolve_threads(None)
    sessions = {
        "float32 in ONNX Runtime": onnxruntime_session(model_path("distilbert", "float"), threads),
        "int8 in ONNX Runtime": onnxruntime_session(quantized, threads),
        "int8 in exact8": exact8.InferenceSession(quantized),
    }
    print(f"{len(labels)} sentences on {cpu_name()}")
    print_header(["Model", "Accuracy", "Right", "Answers changed from float32"])
    answers = []
    for name, session in sessions.items():
        answers.append(np.array([session.run(None, feed)[0].argmax() for feed in feeds]))
        is_right = answers[-1] == labels
        print_row([name, f"{is_right.mean():.1%}", is_right.sum(), np.sum(answers[-1] != answers[0])])


if __name__ == "__main__":
    main()
