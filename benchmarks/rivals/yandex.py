"""The script that a user would write on Yandex's SDK: python yandex.py ENDPOINT SECRET_FILE."""

import json
import sys
import time
from pathlib import Path
from typing import Any

# This file's name would hide the SDK's own `yandex` package.
sys.path.append(sys.path.pop(0))

import jwt
import yandexcloud
from google.protobuf.json_format import MessageToDict
from yandex.cloud.compute.v1.gpu_cluster_service_pb2 import (
    ListGpuClusterInstancesRequest,
    ListGpuClustersRequest,
)
from yandex.cloud.compute.v1.gpu_cluster_service_pb2_grpc import GpuClusterServiceStub
from yandex.cloud.compute.v1.maintenance_service_pb2_grpc import MaintenanceServiceStub
from yandex.cloud.iam.v1.iam_token_service_pb2 import CreateIamTokenRequest
from yandex.cloud.iam.v1.iam_token_service_pb2_grpc import IamTokenServiceStub
from yandex.cloud.maintenance.v2.common_pb2 import ListMaintenancesRequest

FOLDER = "b1gsimulated00000001"


def main(endpoint: str, secret_file: str) -> None:
    address = endpoint.removeprefix("http://")
    # A plaintext client of the SDK looks up no endpoint and sends no token, so the script signs in itself.
    sdk = yandexcloud.SDK(iam_token="unused", endpoint=address)
    key, now = json.loads(Path(secret_file).read_text()), int(time.time())
    audience = "https://iam.api.cloud.yandex.net/iam/v1/tokens"
    claims = {"iss": key["service_account_id"], "aud": audience, "iat": now, "exp": now + 3600}
    assertion = jwt.encode(claims, key["private_key"], "PS256", headers={"kid": key["id"]})
    iam = sdk.client(IamTokenServiceStub, endpoint=address, insecure=True)
    metadata = [("authorization", f"Bearer {iam.Create(CreateIamTokenRequest(jwt=assertion)).iam_token}")]
    compute = sdk.client(GpuClusterServiceStub, endpoint=address, insecure=True)

    def list_all(method: Any, request: Any, field: str) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        while True:
            reply = method(request, metadata=metadata)
            items += map(MessageToDict, getattr(reply, field))
            if not reply.next_page_token:
                return items
            request.page_token = reply.next_page_token

    clusters = list_all(
        compute.List, ListGpuClustersRequest(folder_id=FOLDER, page_size=1000), "gpu_clusters"
    )
    service = sdk.client(MaintenanceServiceStub, endpoint=address, insecure=True)
    listed = list_all(service.List, ListMaintenancesRequest(folder_id=FOLDER, page_size=1000), "maintenances")
    due = {
        each["resourcePath"][0]["id"]: each for each in listed if each["status"] in ("SCHEDULED", "RUNNING")
    }
    for cluster in clusters:
        request = ListGpuClusterInstancesRequest(gpu_cluster_id=cluster["id"], page_size=1000)
        cluster["nodes"] = list_all(compute.ListInstances, request, "instances")
        for node in cluster["nodes"]:
            node["maintenance"] = due.get(node["id"])
    print(sum(len(cluster["nodes"]) for cluster in clusters))


if __name__ == "__main__":
    main(*sys.argv[1:])
