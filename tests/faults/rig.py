"""Simulated clouds, S3 and a bus that fail at a chosen point, and real engines pointed at them."""

import json
import os
import threading
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from gpufleet import Fleet
from gpufleet.clouds import cloud_names
from gpufleet_sim.backplane import Backplane
from gpufleet_sim.config_file import write_config
from gpufleet_sim.http import Reply
from gpufleet_sim.server import simulate
from gpufleet_sim.weather import Weather
from gpufleet_sim.world import World
from tests.support.harness import Harness, without_none
from tests.support.peers import Peers

# boto3 retries none of these, so no step sleeps.
REFUSALS = {
    "400": (400, "BadRequest"),
    "403": (403, "AccessDenied"),
    "409": (409, "ConditionalRequestConflict"),
    "412": (412, "PreconditionFailed"),
}


class TrappedBackplane(Backplane):
    """Springs one trap, and keeps a journal of the heads that it accepted and the events that it met."""

    _turn = threading.Lock()
    _operation = _fault = None

    def reset(self):
        self.objects, self.delivered, self.journal, self.buses = {}, [], [], {"gpufleet"}
        self.on_entry = lambda event: None
        self.weather.clear()
        self.disarm()

    def arm(self, point, fault):
        """`point` is an operation and how many like it to let by. `fault` is a name, or something to do."""
        (self._operation, self._to_skip), self._fault = point, fault

    def disarm(self):
        """Returns whether a named fault was sprung."""
        sprung = self._operation is None and isinstance(self._fault, str)
        self._operation, self._fault, self._caller_is_dead = None, None, False
        return sprung

    def answer(self, request):
        operation, key = _name(request)
        fault = self._trap(operation)
        if callable(fault):
            fault = fault()
        # To the store, a process that has died is one whose every later request comes to nothing.
        if self._caller_is_dead or fault == "crash before" or fault in REFUSALS:
            self._caller_is_dead |= fault == "crash before"
            return _refusal(fault if fault in REFUSALS else "403")
        with self._turn:
            if operation == "PutEvents":
                entries = json.loads(request.body)["Entries"]
                self.journal += [
                    ("offer", entry | {"Detail": json.loads(entry["Detail"])}) for entry in entries
                ]
            delivered, reply = len(self.delivered), super().answer(request)
            self.journal += [("delivery", entry) for entry in self.delivered[delivered:]]
            if operation == "PUT heads" and reply.status == 200:
                self.journal.append(("head", (self.objects[key], dict(self.objects))))
        self._caller_is_dead |= fault == "crash after"
        # A conditional write that landed, and was then retried, is answered with 412.
        return _refusal("412" if fault == "landed 412" else "400") if fault else reply

    def _trap(self, operation):
        with self._turn:
            if operation != self._operation:
                return None
            self._to_skip -= 1
            if self._to_skip >= 0:
                return None
            self._operation = None
            return self._fault


def _name(request):
    """The operation, such as `PutEvents` or `PUT heads`, and its object's key."""
    if target := request.headers.get("X-Amz-Target"):
        return target.rpartition(".")[2], None
    key = request.path.lstrip("/").partition("/")[2]
    return f"{request.method} {key.partition('/')[0]}".strip(), key


def _refusal(name):
    status, code = REFUSALS[name]
    return Reply(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), status)


class ForgetfulWeather(Weather):
    """Leaves items out of chosen replies, as pages that shift under a listing do."""

    _answering = threading.local()

    def clear(self):
        super().clear()
        self._lapses = {}

    def omit(self, call, cluster, places, looks):
        """Leave out the items at these places in these looks at a listing, counted from 1."""
        self._lapses[call, cluster] = places, looks, count(1)

    def admit(self, call, cluster=None):
        # A listing that is not one cluster's, such as a zone's, has the lapse of any cluster.
        lapses = (lapse for (c, name), lapse in self._lapses.items() if c == call and cluster in (None, name))
        places, looks, counter = next(lapses, ((), (), count()))
        self._answering.omitted = places if next(counter) in looks else ()
        return super().admit(call, cluster)

    def page(self, items, token, size):
        kept = [item for place, item in enumerate(items) if place not in self._answering.omitted]
        return super().page(kept, token, size)


class Rig:
    """Shared by every run of a machine, since starting servers and clients costs more than a run does."""

    def __init__(self, stack, folder, clouds):
        self.world = World()
        self.backplane = stack.enter_context(TrappedBackplane(self.world.clock))
        stack.callback(os.environ.update, AWS_ENDPOINT_URL=os.environ["AWS_ENDPOINT_URL"])
        os.environ["AWS_ENDPOINT_URL"] = self.backplane.endpoint
        self.backplane.reset()
        self.peers = stack.enter_context(Peers())
        self.harnesses, self.targets, self._variants = {}, {}, {}
        for cloud in clouds:
            server = stack.enter_context(simulate(cloud, self.world))
            server.weather = ForgetfulWeather()
            (folder / cloud).mkdir()
            harness = Harness(folder / cloud, server, store=f"s3://{Backplane.bucket}", bus="gpufleet")
            [self.targets[cloud]], _ = harness.fleet.engine.targets(harness.fleet.sources)
            self.harnesses[cloud] = harness

    def variant(self, cloud, source=None, **settings):
        """A fleet on the same store whose config differs in these keys."""
        key, harness = repr((cloud, source, settings)), self.harnesses[cloud]
        if key not in self._variants:
            folder = harness.folder / str(len(self._variants))
            folder.mkdir()
            path = write_config(
                folder, [harness.sources[0] | (source or {})], **without_none(harness.settings | settings)
            )
            self._variants[key] = Fleet.load(path, clock=self.world.clock)
        return self._variants[key]

    def reset(self):
        await_stragglers()
        vars(self.world).update(vars(World()))
        self.backplane.reset()
        self.peers.reset()
        for harness in self.harnesses.values():
            harness.weather.clear()


def await_stragglers():
    """A sync that fails leaves its other requests in flight. They belong to its step."""
    while workers := [thread for thread in threading.enumerate() if thread.name == "gpufleet-worker"]:
        try:
            workers[0].join(5)
        except RuntimeError:
            continue  # it is still starting
        assert not workers[0].is_alive(), "a sync left a thread running"


@contextmanager
def open_rig(*clouds):
    with TemporaryDirectory() as folder, ExitStack() as stack:
        yield Rig(stack, Path(folder), clouds or cloud_names())
