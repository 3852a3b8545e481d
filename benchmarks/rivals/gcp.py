"""The script a user would write on google-api-python-client: `python gcp.py ENDPOINT SECRET_FILE`."""

import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from google.oauth2.credentials import Credentials
from google_auth_httplib2 import AuthorizedHttp
from googleapiclient.discovery import build

PROJECT, REGION = "simulated-project", "us-central1"
VM_FIELDS = (
    "nextPageToken,items(id,name,status,machineType,creationTimestamp,labels,guestAccelerators,"
    "lastStartTimestamp,lastStopTimestamp,networkInterfaces/networkIP,scheduling,resourceStatus)"
)


def listed(resource: Any, key: str, **arguments: Any) -> Iterator[dict[str, Any]]:
    request = resource.list(**arguments)
    while request is not None:
        page = request.execute()
        yield from page.get(key, [])
        request = resource.list_next(request, page)


def slurm_nodes(http: Any, endpoint: str, cluster: str) -> Iterator[dict[str, Any]]:
    """The nodes API has no discovery document, so it is called directly."""
    token = ""
    while True:
        reply, body = http.request(f"{endpoint}/v1beta/{cluster}/nodes?pageSize=1000&pageToken={token}")
        if reply.status != 200:
            sys.exit(f"the nodes API answered {reply.status}")
        page = json.loads(body)
        yield from page.get("nodes", [])
        if not (token := page.get("nextPageToken")):
            return


def main(endpoint: str, secret_file: str) -> None:
    http = AuthorizedHttp(Credentials(Path(secret_file).read_text().strip()))
    director = build("hypercomputecluster", "v1", http=http, client_options={"api_endpoint": endpoint})
    compute = build("compute", "v1", http=http, client_options={"api_endpoint": f"{endpoint}/compute/v1/"})
    instances = compute.instances()

    @cache
    def vms_in(zone: str) -> dict[str, dict[str, Any]]:
        vms = listed(instances, "items", project=PROJECT, zone=zone, fields=VM_FIELDS)
        return {vm["name"]: vm for vm in vms}

    rows = []
    parent = f"projects/{PROJECT}/locations/{REGION}"
    for cluster in listed(director.projects().locations().clusters(), "clusters", parent=parent):
        nodes = slurm_nodes(http, endpoint, cluster["name"])
        slots = {node.get("computeEngineDetails", {}).get("instance"): node for node in nodes}
        logins = cluster["orchestrator"]["slurm"].get("loginNodes", {}).get("instances", [])
        for path in filter(None, [*slots, *(login["instance"] for login in logins)]):
            *_, zone, _, name = path.split("/")
            if vm := vms_in(zone).get(name):
                rows.append({"cluster": cluster, "slot": slots.get(path), "vm": vm})
    print(len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
