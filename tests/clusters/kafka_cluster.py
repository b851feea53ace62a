"""Three Kafka nodes in KRaft mode, each a broker and a controller."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import OFFSET_BEGINNING, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.clusters.cluster import Cluster
from tests.rigs.kafka import TIMEOUT, KafkaNode, new_cluster_id, read_to_end, topic_config
from tests.rigs.server import HOST

OFFSETS, TRANSACTIONS = "__consumer_offsets", "__transaction_state"


class Node(KafkaNode):
    java_options = ("-Xmx256m", "-Xss512k", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

    def __init__(self, cluster, number):
        super().__init__()
        self._cluster, self.number = cluster, number

    def prepare(self):
        voters = (f"{one.number}@{HOST}:{one.controller_port}" for one in self._cluster.nodes)
        properties = {
            "node.id": self.number,
            "controller.quorum.voters": ",".join(voters),
            "listeners": f"DIRECT://{HOST}:{self.port},CONTROLLER://{HOST}:{self.controller_port}",
            "listener.security.protocol.map": "DIRECT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.num.partitions": 1,
        }
        self.format(properties, self._cluster.id)


class KafkaCluster(Cluster):
    def build(self):
        self.id = new_cluster_id()
        self.nodes = [Node(self, number) for number in range(3)]
        self.start(self.nodes)

    def start(self, nodes):
        """Together, since none opens its port without a quorum."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(Node.start, nodes))

    def heal(self):
        self.start([node for node in self.nodes if not node.running])
        super().heal()

    @property
    def _running(self):
        return next(node for node in self.nodes if node.running)

    def _partition(self, topic, node=None):
        with (node or self._running).client(AdminClient) as admin:
            found = admin.list_topics(timeout=5).topics.get(topic)
        return found and found.partitions[0]

    def _leader_of(self, topic):
        return {node.number: node for node in self.nodes}[self._partition(topic).leader]

    def create_source(self):
        self.create(self.source)

    def create(self, name):
        topic = NewTopic(name, 1, 3, config={"min.insync.replicas": "2"})
        with self._running.client(AdminClient) as admin:
            admin.create_topics([topic])[name].result(TIMEOUT)

    @property
    def url(self):
        return "kafka://" + ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    @property
    def _dead(self):
        return f"{self.group}.dead"

    @property
    def output(self):
        return f"{self.group}.out"

    def leader(self):
        return self._leader_of(self.source)

    def coordinator(self):
        return self._leader_of(OFFSETS)

    def transaction_coordinator(self):
        return self._leader_of(TRANSACTIONS)

    def connected(self, pid):
        """A consumer reads from the leader. The other node that it depends on is its group's."""
        return self.coordinator()

    def in_sync(self):
        for node in self.nodes:
            with node.client(AdminClient) as admin:
                topics = admin.list_topics(timeout=5).topics
            ours = [self.source, *topics.keys() & {self._dead, self.output, OFFSETS, TRANSACTIONS}]
            if any(len(topics[topic].partitions[0].isrs) < len(self.nodes) for topic in ours):
                return False
        return True

    def dead_letters(self):
        return self.committed(self._dead) if self._partition(self._dead) else []

    def committed(self, topic):
        start = TopicPartition(topic, 0, OFFSET_BEGINNING)
        return [record.value() for record in read_to_end(self._running, [start])]

    def dead_letter_leader(self):
        return self._leader_of(self._dead)

    def dead_letter_replication(self):
        """The replicas, and how many of them must confirm a write."""
        with self._running.client(AdminClient) as admin:
            least = int(topic_config(admin, self._dead)["min.insync.replicas"])
        return len(self._partition(self._dead).replicas), least

    def replace_disk(self, node):
        shutil.rmtree(node.folder / "data")
        node.prepare()
        node.start()
