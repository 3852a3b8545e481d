"""An environment in which no SDK can find a real identity, a metadata server or a proxy."""

import os
from collections.abc import Mapping

_CLOUD_PREFIXES = (
    "AWS_",
    "OCI_",
    "YC_",
    "GOOGLE_",
    "GCLOUD_",
    "GCE_",
    "CLOUDSDK_",
    "KUBE",
    "GPUFLEET_CONFIG",
)


def sealed(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in environment.items()
        if not name.startswith(_CLOUD_PREFIXES) and not name.lower().endswith("_proxy")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": "simulated",
        "AWS_SECRET_ACCESS_KEY": "made-up-for-tests",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        # The discard port: a call that nobody pointed at a server fails on loopback.
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "OCI_CONFIG_FILE": os.devnull,
        "OCI_CLI_RC_FILE": os.devnull,
        "OCI_METADATA_BASE_URL": "http://127.0.0.1:9/opc/v2",
        "YC_METADATA_ADDR": "127.0.0.1:9",
        "CLOUDSDK_CONFIG": os.devnull,
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": "127.0.0.1:9",
        "GCE_METADATA_IP": "127.0.0.1:9",
        "KUBECONFIG": os.devnull,
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "NO_PROXY": "*",
    }


def seal_this_process() -> None:
    environment = sealed(os.environ)
    os.environ.clear()
    os.environ.update(environment)
