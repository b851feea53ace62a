from ackwire import Publisher
from ackwire.testing import wait_until
from tests.plugins.ops.support import check_with_promtool

URL = "sqlite:///queue.db"


def test_the_queues_size_groups_reach_the_api_and_the_metrics(serve, http):
    serve(url=URL)
    http.until_code("/readyz", 200)
    http.act("pause")
    with Publisher(URL) as publisher:
        for size in (10, 10, 20_000):
            publisher.publish("in", b"x" * size, priority="high")

    def groups():
        rows = http.subscriber()["size_groups"]
        return [(row["group"], row["priority"], row["waiting"]) for row in rows]

    wait_until(lambda: groups() == [("small", "high", 2), ("medium", "high", 1)], groups)
    assert http.metric("queue_waiting_messages", size_group="small", priority="high") == 2
    assert http.metric("backlog_messages") == 3
    check_with_promtool(http.get("/metrics").text)
