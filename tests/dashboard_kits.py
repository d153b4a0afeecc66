"""Kits from the FLARE dashboard's REST API, without a listening server. Run as: dashboard_kits.py FOLDER SITE..."""

import io
import json
import os
import sys
import zipfile
from pathlib import Path

from fedlens.flare.local_federation import ADMIN, SERVER, free_port

PASSWORD, PIN = "only-for-tests", "1234"


def main(folder, sites):
    (web := folder / "web").mkdir(parents=True)
    (web / "properties.json").write_text(json.dumps({"server": {"fed_learn_port": free_port()}}))
    os.environ |= {"NVFL_WEB_ROOT": str(web), "NVFL_CREDENTIAL": f"{ADMIN}:{PASSWORD}:coordinator"}
    from nvflare.dashboard.application import init_app

    client, headers = init_app().test_client(), {}

    def call(method, path, **body):
        reply = client.open(f"/nvflare-dashboard/api/v1/{path}", method=method, json=body, headers=headers)
        assert reply.status_code < 300, (path, reply.data)
        return reply

    headers["Authorization"] = "Bearer " + call("POST", "login", email=ADMIN, password=PASSWORD).json["access_token"]
    call("PATCH", "project", short_name="fedlens", title="fedlens", description="A test", server1=SERVER)
    blobs = {SERVER: "servers/1", ADMIN: "users/1"}
    for site in sites:
        blobs[site] = (
            f"clients/{call('POST', 'clients', name=site, organization=site.replace('-', '_')).json['client']['id']}"
        )
        call("PATCH", blobs[site], approval_state=100)
    call("PATCH", "project", frozen=True)
    for name, path in blobs.items():
        zipfile.ZipFile(io.BytesIO(call("POST", f"{path}/blob", pin=PIN).data)).extractall(
            folder / name, pwd=PIN.encode()
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
