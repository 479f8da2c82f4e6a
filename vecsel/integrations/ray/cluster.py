"""Starting a Ray that talks to nobody, and its errors as ours."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray

from vecsel.errors import ShardError, VecselError


def start_local(**options: Any) -> None:
    """Start Ray on this machine, on loopback alone. The options are those of `ray.init`."""
    from ray._private import node, ray_constants

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, on any system this keeps Ray from looking for an outward address.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with no dashboard and no reports, this server asks three clouds' metadata addresses.
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init("local", include_dashboard=False, **options)


def ensure_ray() -> None:
    if not ray.is_initialized():
        start_local()


@contextlib.contextmanager
def ray_errors(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), VecselError):
            raise cause from None
        reason = str(cause or error).strip().partition("\n")[0]
        raise ShardError(f"{what} ({type(error).__name__}: {reason}); {way_out}") from error
