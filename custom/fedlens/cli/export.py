"""`fedlens export`: a job folder for the admin console."""

from pathlib import Path

from fedlens.errors import FedlensError
from fedlens.files import write_folder
from fedlens.flare.job import JobFolder


def export_job(job: JobFolder, out: Path, overwrite: bool) -> None:
    if job.code and not job.simulator_app:
        raise FedlensError("--code travels in app/custom, which --no-custom leaves out. Install it at the sites.")
    files = job.files()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        if not (out / "meta.json").exists():
            raise FedlensError(f"{out} exists and is not a job folder. Choose another --out.")
        if not overwrite:
            raise FedlensError(f"{out} already holds a job. Choose another --out, or pass --overwrite.")
    write_folder(out, files)
    print(f"Wrote {out}. In the admin console: submit_job {out.resolve()}")
