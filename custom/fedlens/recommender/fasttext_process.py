"""fastText, in a process of its own.

It is repeatable on one thread only, and then initialises just a part of its matrix (0.9.3). In a new process a
matrix this large comes from the kernel, so the rest is zeros and not what was freed before, which may be NaN.
"""

import io
import json
import sys
import tempfile

import fasttext
import numpy as np

_UPDATES = 2_000_000  # words seen in training, as far as 3 to 30 epochs allow


def main() -> None:
    request = json.load(sys.stdin)
    if request["pretrained"]:
        model = fasttext.load_model(request["pretrained"])
    else:
        text = "\n".join(request["corpus"])
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as corpus:
            print(text, file=corpus, flush=True)
            epochs = min(max(_UPDATES // len(text.split()), 3), 30)
            model = fasttext.train_unsupervised(
                corpus.name, dim=64, epoch=epochs, minCount=1, bucket=200_000, thread=1, verbose=0
            )
    content = io.BytesIO()
    np.save(content, np.stack([model.get_word_vector(word) for word in request["words"]]))
    sys.stdout.buffer.write(content.getvalue())


if __name__ == "__main__":
    main()
