"""Yandex Cloud: GPU clusters, every other GPU instance and reserved pools, over gRPC."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.adapter.source import VM
from gpufleet.clouds.yandex import permissions, yc
from gpufleet.clouds.yandex.source import INSTALLATIONS, LOGIN_VARIABLES, YandexSource
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import HIDDEN, looks_secret
from gpufleet_schemas import Cluster, Node

_CONSOLE_PAGES = {
    permissions.GPU_CLUSTER: "compute/gpu-cluster",
    permissions.INSTANCE_GROUP: "compute/instance-group",
    permissions.KUBERNETES: "managed-kubernetes/cluster",
}


class Yandex(Cloud[YandexSource]):
    name = "yandex"
    title = "Yandex Cloud"
    other_names = ("yc",)
    example: ClassVar = {"folders": ["b1gexample0123456789"]}
    source_model = YandexSource
    operations = permissions.OPERATIONS
    concurrency = 32  # Clusters are small and many, and all calls share one connection.
    kinds = (permissions.GPU_CLUSTER,)
    clusters_in_words = "GPU clusters"
    machine_kinds = permissions.MACHINE_KINDS
    reservation_operations = (permissions.LIST_RESERVED_POOLS,)
    # An instance says itself whether it is in a GPU cluster, and that is fixed when it is created.
    traits = Traits(lists_managed_machines=False, rolling_kinds=(*kinds, *machine_kinds))

    def connect(self, source: YandexSource, secret: str | None) -> Session:
        from gpufleet.clouds.yandex.reader import YandexSession

        return YandexSession(source, secret, self.operations_of(source))

    def detect(self) -> dict[str, Any] | None:
        try:
            profile = yc.profile(None)
        except BadCredentials:
            profile = None
        has_variable = any(map(os.environ.get, LOGIN_VARIABLES))
        if not (has_variable or (profile and profile.settings)):
            return None
        settings = profile.settings if profile else {}
        folder = os.environ.get("YC_FOLDER_ID") or settings.get("folder-id")
        cloud = os.environ.get("YC_CLOUD_ID") or settings.get("cloud-id")
        table: dict[str, Any] = {"cloud": self.name}
        if place := str(folder or cloud or ""):
            table["folders" if folder else "clouds"] = [HIDDEN if looks_secret(place) else place]
        else:
            table["discover"] = True
        if profile and profile.is_in_kazakhstan:
            table["installation"] = "kz"
        if profile and profile.is_for_a_vm and not has_variable:
            table["credentials"] = VM
        return table

    def policy(self, sources: Sequence[YandexSource]) -> str:
        return permissions.policy(sources, self.kinds_of)

    def operations_of(self, source: YandexSource) -> tuple[Operation, ...]:
        return permissions.operations_of(source, self.kinds_of(source))

    def role_statements(self, source: YandexSource) -> list[dict[str, Any]]:
        return permissions.role_statements(source)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        record = node or cluster
        # With no record to give a region, the folder's ID tells: Kazakhstan's start with ao7.
        kazakh = ((record and record.region) or scope.account).startswith(("kz", "ao7"))
        folder, page = scope.account, "compute"
        if node and node.instance_id:
            folder = getattr(node.details, "folder_id", None) or folder
            page = f"compute/instance/{quote(node.instance_id, safe='')}"
        elif cluster and cluster.kind in _CONSOLE_PAGES:
            page = f"{_CONSOLE_PAGES[cluster.kind]}/{quote(cluster.native_id, safe='')}"
        console = INSTALLATIONS["kz" if kazakh else "ru"].console
        return f"{console}/folders/{quote(folder, safe='')}/{page}"


CLOUD = Yandex()
