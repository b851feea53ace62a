"""The JSON bodies."""

import json

SIZE = 200


def order(size=SIZE, **fields):
    """An order of `size` bytes. The smallest sizes have room for the padding alone."""
    line = {"sku": "A-1042", "quantity": 3, "price": 19.9}
    usual = {"id": 1, "customer": "c-20931", "paid": True, "lines": [line, line]}
    fields = {**(usual if size >= SIZE else {}), **fields, "note": ""}
    fields["note"] = "x" * (size - len(json.dumps(fields)))
    return json.dumps(fields).encode()
