"""Sums across workers, by Gloo's ring. Xoscar binds it in a few megabytes; the usual binding is all of PyTorch."""

import time
from datetime import timedelta
from typing import Any

import ray
from xoscar.collective import xoscar_pygloo as gloo

# A worker that dies closes its connections, and is missed at once. This is for one that is merely slower.
PATIENCE = timedelta(minutes=30)


class Directory:
    """An actor, where the workers leave their addresses for each other."""

    def __init__(self) -> None:
        self.entries: dict[str, object] = {}

    def put(self, key: str, value: object) -> None:
        self.entries[key] = value

    def look_up(self, key: str) -> object:
        return self.entries.get(key)


class Store:
    """The directory, as Gloo calls it."""

    def __init__(self, directory: Any) -> None:  # noqa: ANN401
        self.directory = directory

    def set(self, key: str, value: object) -> None:
        ray.get(self.directory.put.remote(key, value))

    def get(self, key: str) -> object:
        return ray.get(self.directory.look_up.remote(key))

    def wait(self, keys: list[str]) -> None:
        while any(self.get(key) is None for key in keys):
            time.sleep(0.02)

    set_tcp, get_tcp = set, get


class Ring:
    """One worker's connections. It listens on the address that Ray knows its node by."""

    def __init__(self, directory: Any, worker: int, workers: int) -> None:  # noqa: ANN401
        self.context = gloo.rendezvous.Context(worker, workers)
        self.context.setTimeout(PATIENCE)
        self.device = gloo.transport.tcp.CreateDevice(gloo.transport.tcp.attr(ray.util.get_node_ip_address()))
        self.context.connectFullMesh(gloo.rendezvous.CustomStore(Store(directory)), self.device)

    def sum(self, address: int, count: int, *, bits: int) -> None:
        """Replaces floats with their sums, in place. Every worker ends with the same bits."""
        kind = getattr(gloo.GlooDataType_t, f"glooFloat{bits}")
        try:
            gloo.allreduce(self.context, address, address, count, kind, gloo.ReduceOp.SUM, gloo.AllreduceAlgorithm.RING)
        except RuntimeError as error:
            raise ConnectionError(f"a worker was lost while the gradients were summed: {error}") from None
