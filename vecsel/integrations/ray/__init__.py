"""One corpus in shards, built and served on Ray."""

from vecsel.integrations.ray.cluster import start_local
from vecsel.integrations.ray.sharded import ShardedIndex

__all__ = ["ShardedIndex", "start_local"]
