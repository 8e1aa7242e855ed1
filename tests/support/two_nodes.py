"""A Ray cluster of two nodes on loopback. It prints its address, and lives until stdin closes."""

import sys

from normalize_ckpt.pipeline.write.cluster import SMALLEST_OBJECT_STORE, loopback_only

with loopback_only():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(
                num_cpus=1,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                resources={"TPU": 0},
                object_store_memory=SMALLEST_OBJECT_STORE,
            )
        print("address", cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
