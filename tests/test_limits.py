"""Input past each stated limit is refused by name, under a cap on memory and on processor time."""

import gzip
import resource

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import helpers
from fedlens.errors import FedlensError
from fedlens.federation.summing import MAX_MESSAGE, ask


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def wide_text(path):
    header = ",".join(f"c{number}" for number in range(50_000)) + ",outcome\n"
    row = gzip.compress(b"1," * 50_000 + b"x\n")
    (path := path.with_suffix(".csv.gz")).write_bytes(gzip.compress(header.encode()) + row * 50_000)  # 5 GB of text
    return ["fedshap_fcm", "--site", f"a={path}", "--target", "outcome"]


def sheet_up_to(corner):
    def write(path):
        book = openpyxl.Workbook()
        book.active.append(["a", "outcome"])
        book.active[corner] = "x"
        book.save(path := path.with_suffix(".xlsx"))
        return ["fedshap_fcm", "--site", f"a={path}", "--target", "outcome"]

    return write


def labels(*settings, **counts):
    def write(path):
        rows = pd.DataFrame({"a": np.random.default_rng(0).normal(size=200_000)})
        for name, count in ({"outcome": 2} | counts).items():
            rows[name] = "v" + (rows.index % count).astype(str)
        rows.to_parquet(path := path.with_suffix(".parquet"))
        return ["fedshap_fcm", "--site", f"a={path}", "--target", "outcome", *helpers.as_flags(settings)]

    return write


def images(count, size):
    def write(path):
        x = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
        np.savez(path := path.with_suffix(".npz"), x=x, y=np.arange(count) % 2)
        return ["fedshap_gan", "--site", f"a={path}", "--set", f"data.size={size}"]

    return write


def pictures(count, side):
    def write(path):
        (path / "one").mkdir(parents=True)
        Image.new(*(("RGB", (side, side), "red") if count > 1 else ("1", (side, side)))).save(
            first := path / "one/0.png"
        )
        for number in range(1, count):
            (path / f"one/{number}.png").hardlink_to(first)
        return ["fedshap_gan", "--site", f"a={path}"]

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "refusal"),
    [
        (wide_text, "it has 50,001 columns, and the limit is 2,000"),
        (sheet_up_to("XFD1000"), "it has 16,384 columns, and the limit is 2,000"),
        (sheet_up_to("XFD1048576"), "has cells too far apart"),
        (labels(code=6000), "6,000 categories, and the limit is 1,000"),
        (labels(**{f"kind {letter}": 900 for letter in "abcdef"}), "5,000 in all"),
        (labels(outcome=20_000), "20000 classes, and the limit is 100"),
        (labels("network.hidden=" + ",".join(["8192"] * 16)), "weights, and the limit is 67,108,864"),
        (images(100, 20_000), "used at 4 to 256 pixels"),
        (images(50_000, 256), "the limit of 8 GiB"),
        (pictures(1, 12_000), "more than 80,000,000 pixels"),
        (pictures(50_000, 256), "the limit is 8 GiB"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_input_past_a_limit_is_refused_within_the_caps(tmp_path, write, refusal):
    done = helpers.command("run", *write(tmp_path / "input"), "--in-process", "--out", tmp_path / "out", preexec_fn=cap)
    assert (done.returncode, refusal in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr


def test_a_message_past_the_limit_is_never_sent():
    weights = np.broadcast_to(np.float32(0), MAX_MESSAGE // 8)
    with pytest.raises(FedlensError, match=r"a message of 2\.0 GiB"):
        ask(None, ["a"], {"step": "training", "update": True, "arguments": {"weights": weights}})
