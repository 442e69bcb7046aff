"""Runs a bench on two Ray nodes and kills one. Arguments: each node's daemon, then the command.

With KEEP_NODES set, it kills none. It must run in network and PID namespaces of its own.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import fumehood

assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# The second makes Ray take the loopback address, and not look for a route to a public one.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def main(first, second, *command):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and the statistics off, this process asks clouds' metadata servers.
    Node.start_api_server = lambda *_, **__: None
    cluster, nodes = Cluster(), []
    health = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"include_dashboard": False, "no_monitor": True, "_system_config": health}
    for daemon, settings in ((first, head), (second, {})):
        os.environ["FUMEHOOD_ADDRESS"] = daemon
        nodes.append(cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **settings))
    os.environ |= {"FUMEHOOD_ADDRESS": first, "RAY_ADDRESS": cluster.address}

    log = Path("run/results.jsonl")
    with subprocess.Popen(command) as bench, fumehood.connect(second) as hood:
        if "KEEP_NODES" in os.environ:
            bench.wait()
        while bench.poll() is None and not (log.exists() and nodes[1].node_id in log.read_text()):
            time.sleep(0.05)
        while bench.poll() is None and not hood.sandboxes():
            time.sleep(0.05)
        cluster.remove_node(nodes[1], allow_graceful=False)
    Path("nodes.json").write_text(json.dumps([node.node_id for node in nodes]))
    names, counts = map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert counts[names.index("OutNoRoutes")] == "0", "something sought another address"
    return bench.returncode


os._exit(main(*sys.argv[1:]))
