"""Sends made-up documents of every size to the RabbitMQ queue `documents`."""

import os

from ackwire import Outgoing, Publisher


def edifact(reference: int, sender: str, kind: str, lines: int = 1) -> str:
    return (
        f"UNA:+.? 'UNB+UNOC:3+{sender}+HUB+270101:1200+{reference}'UNH+1+{kind}:D:96A:UN'"
        + "LIN+1++4000862141404:SRS'" * lines
        + f"UNT+{lines + 2}+1'UNZ+1+{reference}'"
    )


def idoc(sender: str, lines: int) -> str:
    control = f"<EDI_DC40><MESTYP>INVOIC</MESTYP><SNDPRN>{sender}</SNDPRN></EDI_DC40>"
    items = "<E1EDP01><MENGE>1</MENGE></E1EDP01>" * lines
    return f"<INVOIC02><IDOC>{control}{items}</IDOC></INVOIC02>"


DOCUMENTS = [
    edifact(1, "MILL", "PRICAT", lines=120_000),
    edifact(2, "MILL", "PRICAT", lines=30_000),
    idoc("MILL", lines=5_000),
    *(edifact(reference, "SHOP", "ORDERS") for reference in range(10, 30)),
    idoc("ACME", lines=3),
    edifact(3, "SHOP", "DESADV"),
    edifact(10, "SHOP", "ORDERS"),  # A repeat: delayed, then filed too.
]

with Publisher(os.environ["RABBIT_URL"]) as publisher:
    count = publisher.publish_many(Outgoing("documents", body) for body in DOCUMENTS)
print(f"sent {count} documents")
