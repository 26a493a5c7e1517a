"""Sending work to other processes, and reaching Ray."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.native import load_triton_safely

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too: Ray then keeps to loopback, and does not look for
    # its own address by opening a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_OBJECT_STORE_BYTES = 2**30  # Ray would take a third of the memory


class _Pickler(cloudpickle.Pickler):
    any_gpu = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule) and hasattr(value, "_in_spec"):
            value = _traced(value)
        if isinstance(value, torch.jit.ScriptModule):  # it refuses pickle
            torch.jit.save(value, saved := io.BytesIO())
            return torch.jit.load, (io.BytesIO(saved.getvalue()),)
        if self.any_gpu and isinstance(value, torch.Tensor) and value.is_cuda:
            parameter = isinstance(value, torch.nn.Parameter)
            return _to_first_gpu, (value.detach().cpu(), parameter, value.requires_grad)
        if self.any_gpu and isinstance(value, torch.device) and value.type == "cuda":
            return torch.device, ("cuda:0",)
        return super().reducer_override(value)


def _traced(exported: Any) -> Any:
    """What `torch.export` makes cannot be pickled, but its graph remembers its inputs."""
    inputs = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    zeros = [torch.zeros([*map(int, x.shape)], dtype=x.dtype, device=x.device) for x in inputs]
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(exported, exported._in_spec.unflatten(zeros)[0], strict=False)


def _to_first_gpu(tensor: torch.Tensor, parameter: bool, requires_grad: bool) -> torch.Tensor:
    moved = tensor.to("cuda:0")
    return torch.nn.Parameter(moved, requires_grad) if parameter else moved


def pack(work: Any, remedy: str, any_gpu: bool = False) -> bytes:
    """Pickle work for another process. `remedy` is what to do if that fails.

    With `any_gpu`, what is on a GPU here goes to the first one there.
    """
    try:
        pickler = _Pickler(payload := io.BytesIO())
        pickler.any_gpu = any_gpu
        pickler.dump(work)
        return payload.getvalue()
    except Exception as error:  # pickling runs the user's code
        raise UsageError(
            f"The env or the agent cannot be sent to another process: {error}. {remedy}"
        ) from error


def unpack(payload: bytes) -> Any:
    """The inverse of `pack`."""
    load_triton_safely()  # the payload may import a renderer
    return cloudpickle.loads(payload)


@contextmanager
def ray_connection(cpus: int) -> Iterator[None]:
    """The caller's own connection, or the cluster at `RAY_ADDRESS`, or else a private instance."""
    require_extra("ray", "Running on Ray", "ray")
    import ray

    if ray.is_initialized():
        yield
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init(logging_level=logging.WARNING, log_to_driver=False)
    else:
        with on_loopback():
            ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
                log_to_driver=False,
            )
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start in the block keep to this machine, and ask nothing of any other."""
    variables = {**_PRIVATE, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        patch.dict(os.environ, variables),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read at import
        # Even with statistics and the dashboard off, that server asks the clouds' metadata
        # addresses where it is running. Tasks and actors do not need it.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield
