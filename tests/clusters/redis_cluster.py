"""Redis under three sentinels, and Redis Cluster."""

import shutil
import time

import redis

from ackwire.testing import wait_until
from tests.clusters.cluster import Cluster
from tests.rigs.redis import PASSWORD, RedisServer, redis_server
from tests.rigs.server import HOST, free_port

SERVICE = "mymaster"
SLOTS = 16384
# As in Redis's own tutorials. The defaults, 30 s and 15 s, would only make the tests longer.
DOWN_AFTER_MS = 5000


class Node(RedisServer):
    def __init__(self, settings=""):
        super().__init__()
        self.more_settings = settings

    def settings(self):
        return f"port {self.port}\n{self.more_settings}"

    def ask(self, *command):
        with redis.Redis(HOST, self.port, socket_timeout=2, retry=None, protocol=2) as client:
            return client.execute_command(*command)

    def replication(self):
        return self.ask("INFO", "replication")

    def wipe(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        self.prepare()


class SentinelServer(Node):
    def prepare(self):
        (self.folder / "sentinel.conf").write_text(f"bind {HOST}\n{self.settings()}")

    def launch(self):
        self.spawn([redis_server(), "sentinel.conf", "--sentinel"])


class ClusterNode(Node):
    def __init__(self):
        self.bus_port = free_port()
        super().__init__(
            f"""
            cluster-enabled yes
            cluster-port {self.bus_port}
            cluster-node-timeout {DOWN_AFTER_MS}
            """
        )

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")

    def meet(self, other):
        self.ask("CLUSTER", "MEET", HOST, other.port, other.bus_port)


def url_of(scheme, servers, path=""):
    hosts = ",".join(f"{HOST}:{server.port}" for server in servers)
    return f"{scheme}://app:{PASSWORD}@{hosts}{path}"


class _Redis(Cluster):
    def master_of(self, key):
        raise NotImplementedError

    def at(self, port):
        return next(node for node in self.nodes if node.port == port)

    def options(self):
        return {"mode": "stream"}

    def create_source(self):
        """The subscriber makes it."""

    def leader(self):
        return self.master_of(self.source)

    def dead_letter_leader(self):
        return self.master_of(f"{self.group}.dead")

    def bodies(self, key):
        return [fields[b"body"] for _, fields in self.master_of(key).ask("XRANGE", key, "-", "+")]

    def dead_letters(self):
        return self.bodies(f"{self.group}.dead")

    def replicas_of(self, master):
        info = master.replication()
        listed = (info[f"slave{number}"] for number in range(info["connected_slaves"]))
        return [self.at(one["port"]) for one in listed if one["state"] == "online"]

    def has_replicas(self, master, count):
        replicas = self.replicas_of(master)
        linked = all(one.replication()["master_link_status"] == "up" for one in replicas)
        return master.replication()["role"] == "master" and len(replicas) == count and linked


class RedisSentinel(_Redis):
    def build(self):
        self.nodes.append(master := Node())
        self.nodes += [Node(f"replicaof {HOST} {master.port}") for _ in range(2)]
        for node in self.nodes:
            node.start()
        self.until(lambda: self.has_replicas(master, 2), "the replicas")
        settings = f"""
            sentinel monitor {SERVICE} {HOST} {master.port} 2
            sentinel down-after-milliseconds {SERVICE} {DOWN_AFTER_MS}
            sentinel failover-timeout {SERVICE} {2 * DOWN_AFTER_MS}
        """
        self.others += [SentinelServer(settings) for _ in range(3)]
        for sentinel in self.others:
            sentinel.start()

    @property
    def url(self):
        return url_of("redis+sentinel", self.others, f"/{SERVICE}")

    def master_of(self, key=None):
        return self.at(self.others[-1].ask("SENTINEL MASTER", SERVICE)["port"])

    def in_sync(self):
        master = self.master_of()

        def agrees(sentinel):
            state = sentinel.ask("SENTINEL MASTER", SERVICE)
            replicas = sentinel.ask("SENTINEL SLAVES", SERVICE)
            usable = [(one["flags"], one["master-link-status"]) for one in replicas]
            seen = state["port"], state["flags"], state["num-other-sentinels"], usable
            return seen == (master.port, "master", 2, [("slave", "ok")] * 2)

        return self.has_replicas(master, 2) and all(map(agrees, self.others))

    def replace_disk(self, node):
        node.more_settings = f"replicaof {HOST} {self.master_of().port}"
        node.wipe()
        node.start()

    def fail_over(self, key=None):
        """As an operator does before maintenance. It returns at once."""
        self.others[-1].ask("SENTINEL", "FAILOVER", SERVICE)


class RedisCluster(_Redis):
    """Three masters."""

    replicas = 1
    _may_fail_over_at = 0.0

    def build(self):
        self.nodes += [ClusterNode() for _ in range(3 * (1 + self.replicas))]
        for node in self.nodes:
            node.start()
        masters = self.nodes[:3]
        for number, node in enumerate(masters):
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            first, end = number * SLOTS // 3, (number + 1) * SLOTS // 3
            node.ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for number, node in enumerate(self.nodes):
            for other in self.nodes[:number]:
                node.meet(other)
        for number, node in enumerate(self.nodes[3:]):
            self.attach(node, masters[number % 3])

    def attach(self, node, master):
        self.until(lambda: node.ask("CLUSTER", "REPLICATE", master.id), "it to know its master")

    @property
    def url(self):
        return url_of("redis+cluster", self.nodes)

    def _layout(self, node):
        ranges = node.ask("CLUSTER", "SLOTS")
        return sorted((one[0], one[1], one[2][1], len(one) - 3) for one in ranges)

    def master_of(self, key):
        node = next(node for node in self.nodes if node.running)
        slot = node.ask("CLUSTER", "KEYSLOT", key)
        return next(self.at(one[2]) for one in self._layout(node) if one[0] <= slot <= one[1])

    def in_sync(self):
        layout = self._layout(self.nodes[0])
        return all(
            b"cluster_state:ok" in node.ask("CLUSTER", "INFO") and self._layout(node) == layout
            for node in self.nodes
        ) and all(
            count == self.replicas and self.has_replicas(self.at(port), count)
            for _, _, port, count in layout
        )

    def replace_disk(self, node):
        living = [other for other in self.nodes if other is not node]
        # Messages can flow through other shards while its replica has yet to take over.
        self.until(
            lambda: all(other.replication().get("master_port") != node.port for other in living),
            "the failover",
        )
        masters = [other for other in living if other.replication()["role"] == "master"]
        for other in living:
            for line in other.ask("CLUSTER", "NODES").splitlines():
                if b":%d@" % node.port in line:
                    other.ask("CLUSTER", "FORGET", line.split()[0])
        node.wipe()
        node.start()
        for other in living:
            node.meet(other)
        self.attach(node, next(master for master in masters if not self.replicas_of(master)))

    def fail_over(self, key=None):
        """As an operator does before maintenance. It does not wait for the outcome."""
        # The masters refuse a second vote about one node within twice the node timeout.
        wait_until(lambda: time.monotonic() > self._may_fail_over_at, "a vote to be allowed", 30)
        self._may_fail_over_at = time.monotonic() + 2 * DOWN_AFTER_MS / 1000 + 1
        (replica,) = self.replicas_of(self.master_of(self.source if key is None else key))
        replica.ask("CLUSTER", "FAILOVER")

    def move_slot(self, key):
        """To another master, as `redis-cli --cluster reshard` does it."""
        old = self.master_of(key)
        masters = [node for node in self.nodes if node.replication()["role"] == "master"]
        new = next(node for node in masters if node is not old)
        slot = old.ask("CLUSTER", "KEYSLOT", key)
        new.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", old.id)
        old.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", new.id)
        while keys := old.ask("CLUSTER", "GETKEYSINSLOT", slot, 100):
            old.ask("MIGRATE", HOST, new.port, "", 0, 10_000, "KEYS", *keys)
        for node in dict.fromkeys([new, old, *masters]):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", new.id)
