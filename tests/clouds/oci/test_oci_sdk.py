"""What the adapter needs of the SDK's internals. A failure here means that a new SDK has changed them."""

import threading

from gpufleet.clouds.oci.api import Clients
from gpufleet.clouds.oci.auth import load_profile, signer_of
from gpufleet.clouds.oci.permissions import LIST_MEMORY_CLUSTERS
from gpufleet.support.threads import run_each
from gpufleet_sim.oci.server import OciServer
from tests.clouds.oci.watching import COMPARTMENT


def lister(server, connections=1):
    clients = Clients(load_profile(server.secret(), None), server.endpoint, connections)
    return lambda *_: clients.send(LIST_MEMORY_CLUSTERS, "us-ashburn-1", compartment_id=COMPARTMENT)


def test_skip_deserialization_still_gives_the_raw_json(world, server):
    world.add_cluster("oci", "rack")
    assert [item["displayName"] for item in lister(server)().data["items"]] == ["rack"]


def test_the_pool_of_base_client_session_still_keeps_a_connection_for_each_thread(world):
    threads = 16  # The SDK's own pool keeps ten.
    together, handlers = threading.Barrier(threads, timeout=10), set()

    class Counting(OciServer):
        def answer(self, request):
            handlers.add(threading.current_thread())  # The server has one thread for each connection.
            together.wait()
            return super().answer(request)

    with Counting(world) as server:
        send = lister(server, threads)
        for _ in range(2):
            run_each(send, range(threads), threads)
    assert len(handlers) == threads


def test_the_signer_still_takes_the_key_as_text_and_shows_it_as_private_key(server):
    signer = signer_of(load_profile(server.secret(), None))
    assert signer.private_key.public_key().public_numbers() == server.key.public.public_numbers()
