"""Kafka on three nodes."""

import uuid
from types import SimpleNamespace

import pytest

import ackwire
from ackwire import Outgoing
from tests.clusters.kafka_cluster import KafkaCluster
from tests.clusters.load import Load
from tests.clusters.scenarios import Scenarios


def refuse(message):
    raise ackwire.Permanent("unwanted")


class TestKafka(Scenarios):
    cluster_type = KafkaCluster

    def test_the_dead_letter_topic_is_replicated_like_its_source(self, cluster):
        with ackwire.Publisher(cluster.url) as publisher:
            publisher.publish(cluster.source, b"a")
        table = cluster.subscriber(handler=SimpleNamespace(on_message=refuse))
        with ackwire.serve({"subscribers": {"main": table}}):
            cluster.until(cluster.dead_letters, "the dead letter")
        assert cluster.dead_letter_replication() == (3, 2)

    def test_exactly_once_holds_while_each_coordinator_dies_and_freezes(self, cluster):
        cluster.create(cluster.output)
        table = cluster.subscriber(exactly_once=True, forward={"destination": cluster.output})
        with ackwire.serve({"subscribers": {"main": table}}) as app:

            def until_flowing():
                goal = app.status()["main"].emitted + 200
                cluster.until(lambda: app.failed or app.status()["main"].emitted > goal, "outputs")
                assert not app.failed

            with Load(cluster) as load:
                until_flowing()
                for find in (cluster.transaction_coordinator, cluster.coordinator):
                    cluster.until(find, "its node").kill()
                    until_flowing()
                    cluster.heal()
                    with cluster.frozen(cluster.until(find, "its node")):
                        until_flowing()
                    cluster.heal()
            assert load.crash is None
            inputs = cluster.committed(cluster.source)
            cluster.until(lambda: len(cluster.committed(cluster.output)) >= len(inputs), "the rest")
        assert {body.encode() for body in load.confirmed} <= set(inputs)
        assert cluster.committed(cluster.output) == cluster.committed(cluster.source)

    @pytest.mark.parametrize("survivor", ["the coordinator", "another"])
    def test_with_two_nodes_down_no_member_is_ready_and_nothing_is_refused(self, cluster, survivor):
        handled = {"classic": set(), "consumer": set()}
        tables = {
            protocol: cluster.subscriber(
                group=f"g{uuid.uuid4().hex}",
                handler=SimpleNamespace(on_message=lambda message, to=bodies: to.add(message.body)),
                options={"config": {"group.protocol": protocol}},
            )
            for protocol, bodies in handled.items()
        }
        with (
            ackwire.serve({"subscribers": tables}) as app,
            ackwire.Publisher(cluster.url) as publisher,
        ):

            def ready():
                return {status.connected for status in app.status().values()}

            def until_handled(body):
                cluster.until(lambda: not publisher.send([Outgoing(cluster.source, body)]), "room")
                cluster.until(lambda: all(body in each for each in handled.values()), "both groups")
                cluster.until(lambda: ready() == {True}, "both to be ready")

            until_handled(b"before")
            coordinator = cluster.coordinator()
            others = [node for node in cluster.nodes if node is not coordinator]
            for node in others if survivor == "the coordinator" else [coordinator, others[0]]:
                node.kill()
            cluster.until(lambda: ready() == {False}, "neither to be ready")
            # Each attempt takes ten seconds, so together they outlast the members' sessions.
            for _ in range(5):
                with pytest.raises(ackwire.ConnectionLost):
                    publisher.send([Outgoing(cluster.source, bytes(2**17))])
                assert ready() == {False}
            cluster.heal()
            until_handled(b"after")
            assert not app.failed
