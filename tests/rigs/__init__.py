"""Real brokers for the tests. Each module named after a plugin exports its `RIGS`."""

from functools import cache
from importlib import import_module
from pathlib import Path

PLUGINS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if (Path(__file__).parents[2] / "plugins" / path.stem).is_dir()
)


def rigs_of(plugin):
    return list(import_module(f"{__name__}.{plugin}").RIGS)


@cache
def all_rigs():
    """Those of every module that imports. One that does not fails a test of its own."""
    rigs = []
    for plugin in PLUGINS:
        try:
            found = rigs_of(plugin)
            for rig in found:
                rig.declared()
        except Exception:
            continue
        rigs += found
    return rigs
