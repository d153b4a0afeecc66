"""Write the files that follow from the code: the folders under jobs/. A test checks that they are current."""

from pathlib import Path

from fedlens.flare.job import stock_job
from fedlens.methods import METHODS

ROOT = Path(__file__).resolve().parents[1]


def generated() -> dict[Path, bytes]:
    return {
        ROOT / "jobs" / name / path: content
        for name, method in METHODS.items()
        for path, content in stock_job(method).files().items()
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
