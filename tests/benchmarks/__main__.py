"""The command: choose cases, start each broker's server once, and report."""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from textwrap import indent

import click

from tests.benchmarks import report
from tests.benchmarks.brokers import BROKERS
from tests.benchmarks.contender import ROOT
from tests.benchmarks.heat import Effort, Heat
from tests.benchmarks.suites import SUITES

FULL = Effort(rounds=5, scale=1, patience=30)
QUICK = Effort(rounds=1, scale=0.02, patience=60)


def chosen(suites, brokers, words):
    """Broker by broker, so that one server runs at a time."""
    for broker in brokers or BROKERS:
        for suite in suites or SUITES:
            for case in SUITES[suite]:
                offered = case.brokers if brokers else case.by_default or case.brokers
                if broker in offered and words.lower() in case.title.lower():
                    yield broker, suite, case


def run(case, broker, effort):
    heat = Heat(case, broker, effort)
    medians = heat.run()
    broker.clear()
    return {
        "figures": [report.figure(case, goal, medians) for goal in case.goals(broker.name)],
        "medians": medians,
        "notes": heat.notes,
        "failures": heat.failures,
        "server": broker.version,
    }


def show(title, part):
    click.echo(f"{title}: {'; '.join(part['notes'])}".removesuffix(": "))
    for label, metrics in part["medians"].items():
        values = ", ".join(f"{metric} {report.number(value)}" for metric, value in metrics.items())
        click.echo(f"    {label}: {values}")
    for label, failure in part["failures"].items():
        click.echo(indent(f"{label} FAILED: {failure}", "    "))


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("-b", "--broker", "brokers", multiple=True, type=click.Choice(list(BROKERS)))
@click.option("-k", "--case", "words", default="", help="Only cases with this in their title.")
@click.option("--quick", is_flag=True, help="One round with tiny counts. Nothing is recorded.")
@click.option("--write-docs", is_flag=True, help="Put the recorded figures in the docs; run none.")
def main(suites, brokers, words, quick, write_docs):
    """Measure ackwire beside its peers. Exits 1 if a contender failed, not for a missed target."""
    results = report.Results(ROOT / ".cache" / "benchmarks.json")
    if write_docs:
        results.write_docs(SUITES)
        return
    plan = list(chosen(suites, brokers, words))
    if not plan:
        raise click.UsageError("no case fits that choice of suites, brokers and title")
    figures, failed, server_type = {suite: [] for suite in SUITES}, False, None
    with ExitStack() as servers:
        for name in dict.fromkeys(name for name, _, _ in plan):
            try:
                if server_type is not BROKERS[name].server_type:
                    servers.close()
                    server = servers.enter_context(BROKERS[name].server_type())
                    server_type = BROKERS[name].server_type
                broker = BROKERS[name](server)
                for suite, case in (entry[1:] for entry in plan if entry[0] == name):
                    start = time.monotonic()
                    part = run(case, broker, QUICK if quick else FULL)
                    show(f"{name}, {suite}, {case.title} ({time.monotonic() - start:.0f} s)", part)
                    figures[suite] += [(name, figure) for figure in part["figures"]]
                    failed |= bool(part["failures"])
                    if not quick:
                        results.record(suite, case, name, part)
                broker.close()
            except Exception as error:
                click.echo(f"{name} FAILED: {type(error).__name__}: {error}")
                failed, server_type = True, None
    for suite, found in figures.items():
        if found:
            click.echo(f"\n{suite}\n{report.table(found)}")
    verdicts = Counter(report.verdict(figure) for found in figures.values() for _, figure in found)
    click.echo("\n" + ", ".join(f"{verdicts[word]} {word}" for word in ("met", "missed", "failed")))
    if quick:
        click.echo("A quick run shows only that everything works: its figures mean nothing.")
    sys.exit(failed)


main()
