"""Takes the manual's picture of the status page: `python -m tests.plugins.ops.screenshot`."""

import contextlib
import json
import logging
import math
import random
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import ackwire
from tests.plugins.ops.browser import chromium
from tests.plugins.ops.support import TOKEN, Http

PICTURE = Path(__file__).parents[3] / "docs/status-page.png"
URL = "sqlite:///queue.db"


def take_order(message):
    time.sleep(0.002)
    if (order := message.json())["quantity"] < 0:
        raise ValueError(f"order {order['id']} has a negative quantity")


def subscriber(source, on_message, **keys):
    handler = SimpleNamespace(on_message=on_message)
    return {"url": URL, "source": source, "handler": handler, **keys}


def traffic(second):
    for number in range(int(260 + 130 * math.sin(second / 6) + random.randrange(50))):
        quantity = -1 if second % 23 == 9 and number == 0 else 2
        order = {"id": second * 1000 + number, "item": "tea", "quantity": quantity}
        yield ackwire.Outgoing("orders", json.dumps(order))
    for size in random.choices([100, 20_000, 600_000], [40, 8, 1], k=12):
        yield ackwire.Outgoing("invoices", b"x" * size, priority=random.choice([None, "high"]))
    yield from (ackwire.Outgoing("mails", b"Hello") for _ in range(random.randrange(20, 30)))


def main():
    random.seed(1)
    logging.disable()
    http = Http()
    subscribers = {
        "orders": subscriber("orders", take_order, concurrency=8, retry={"attempts": 1}),
        "invoices": subscriber("invoices", lambda: time.sleep(0.12), prefetch=4),
        "mails": subscriber("mails", lambda: time.sleep(0.01), prefetch=10),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        ackwire.serve({"ops": http.table, "subscribers": subscribers}) as app,
        ackwire.Publisher(URL) as publisher,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1160, "height": 600})
        page.goto(http.url)
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        began = time.monotonic()
        for second in range(64):
            if second == 48:
                app.pause("mails")
            publisher.publish_many(traffic(second))
            time.sleep(max(0, began + second + 1 - time.monotonic()))
        page.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()
