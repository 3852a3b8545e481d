"""Stand-ins for what a login leans on: a vendor's CLI, and a VM's metadata service on loopback."""

import os

from gpufleet_sim.http import HttpServer, Reply

TOKEN_PATH = "/computeMetadata/v1/instance/service-accounts/default/token"


def install_program(folder, monkeypatch, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


class Metadata(HttpServer):
    """Serves `pages` by path to requests that have the header, and notes what was asked."""

    def __init__(self, pages, header=("Metadata-Flavor", "Google")):
        super().__init__()
        self.pages, self.header, self.asked = pages, header, []

    @property
    def host(self):
        return self.endpoint.removeprefix("http://")

    def answer(self, request):
        self.asked.append(request.path)
        if request.headers.get(self.header[0]) != self.header[1] or request.path not in self.pages:
            return self.refusal("gone", request.path)
        return Reply(self.pages[request.path])

    def refusal(self, kind, call):
        return Reply(b"", 404)
