"""A task queue's worker. Its tasks are in another module, since huey names them after theirs."""

from tests.benchmarks.programs.task_queues import PEERS
from tests.benchmarks.programs.work import handle, job

PEERS[job.variant](job.url, handle).work()
