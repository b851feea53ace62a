"""`ackwire queue`. Every command line loads this module, so the rest is imported when needed."""

import json
from contextlib import closing
from typing import Any

import click

import ackwire


def add_commands(cli: click.Group) -> None:
    cli.add_command(queue)


@click.group()
def queue() -> None:
    """Look into a SQLite or PostgreSQL queue."""


@queue.command()
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def stats(url: str, as_json: bool) -> None:
    """Show each queue's depth and oldest age, by size group and priority."""
    from ackwire_queue import schema
    from ackwire_queue.broker import QueueBroker
    from ackwire_queue.stats import queue_stats

    broker = ackwire.open_broker(url, {})
    if not isinstance(broker, QueueBroker):
        raise ackwire.ConfigError("queue stats needs a sqlite:// or postgresql:// URL")
    with closing(broker.connect(create=False)) as database:
        names = "SELECT name, id FROM ackwire_queues"
        found = sorted(database.query(names)) if schema.exists(database) else []
        queues = {name: queue_stats(database, number) for name, number in found}
    if as_json:
        click.echo(json.dumps(queues, indent=2))
    else:
        click.echo("\n\n".join(_table(*item) for item in queues.items()) or "There are no queues.")


def _table(name: str, counts: dict[str, Any]) -> str:
    lines = ["{}: {waiting} waiting, {delayed} delayed, {leased} leased".format(name, **counts)]
    if counts["size_groups"]:
        lines.append(f"  {'group':<11}{'priority':<10}{'waiting':>9}{'oldest':>13}")
    for row in counts["size_groups"]:
        note = "  no live service" if row["group"] in counts["unserved"] else ""
        line = "  {group:<11}{priority:<10}{waiting:>9}{oldest_seconds:>11.1f} s".format(**row)
        lines.append(line + note)
    return "\n".join(lines)
