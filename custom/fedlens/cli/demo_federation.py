"""scripts/demo-federation: provision on localhost, submit through the admin console, download, and stop."""

import json
import tempfile
from pathlib import Path

from fedlens.cli.kits import TEMPLATES, KitOptions, prepare_kit
from fedlens.errors import FedlensError
from fedlens.federation.site import DemoShare
from fedlens.files import write_folder
from fedlens.flare.job import EVENTS_FILE, stock_job
from fedlens.flare.local_federation import SERVER, LocalFederation, provision
from fedlens.methods import method_named
from fedlens.methods.running import closing_words

SITES = ("site-1", "site-2", "site-3")


def demo_federation(job: str, parent: Path) -> None:
    method = method_named(job)
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{job}-", dir=parent)).resolve()
    print(f"Provisioning a server, {len(SITES)} sites and an admin in {folder}", flush=True)
    kits = provision(TEMPLATES / "project.localhost.yml", SITES, folder)
    prepare_kit(kits / SERVER, KitOptions(no_custom=True, sites=SITES))
    # A provisioned site never falls back to demo data, so each is given its share as a file of its own.
    (folder / "data").mkdir()
    for index, site in enumerate(SITES):
        path = method.demo.write(folder / "data" / site, DemoShare(index, len(SITES)))
        prepare_kit(kits / site, KitOptions(datasets=[f"default={path}"], no_custom=True))
    write_folder(folder / job, stock_job(method).files())
    print(f"The sites hold {method.demo.description}.\nStarting them with mutual TLS", flush=True)
    with LocalFederation(kits, SITES) as federation:
        job_id = federation.submit(folder / job)
        print(f"Submitted {job} as {job_id}; waiting for it", flush=True)
        status, download = federation.wait(job_id), federation.download(job_id)
    if status != "FINISHED:COMPLETED":
        events = (download / EVENTS_FILE).read_text("utf-8").splitlines() if (download / EVENTS_FILE).exists() else []
        cause = json.loads(events[-1]).get("text", "") if events else f"See the logs in {download}."
        raise FedlensError(f"The job ended as {status}. {cause}")
    print("\n".join(closing_words(download / "result")[:-1]))
    print(download / "result")
