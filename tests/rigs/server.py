"""Private server processes on loopback ports, which cannot outlive the tests."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from ackwire.testing import wait_until

HOST = "127.0.0.1"
_handed_out = set()
# A port is chosen some time before it is bound, so parallel workers must not share any.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(10_000 + _WORKER % 16, 32_000, 16)


def free_port():
    """Below the range of outgoing connections, so that none takes it while a server restarts."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def program(name, install, *folders):
    """The path of a program, looked for in `folders` and then on PATH."""
    search = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    if found := shutil.which(name, path=search):
        return found
    raise RuntimeError(f"these tests need {name}. Install it with: {install}")


class Child(subprocess.Popen):
    """A process with a group of its own, which is killed when we end, however we end."""

    def __init__(self, command, **keywords):
        keywords.setdefault("stdin", subprocess.DEVNULL)
        super().__init__([str(word) for word in command], start_new_session=True, **keywords)
        # The guard's input closes when this process dies, even by SIGKILL.
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read _; kill -9 -{self.pid}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def end(self, first=signal.SIGKILL, timeout=30):
        """Signal it, give it time, then kill whatever is left of its group."""
        self.send_signal(first)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        self._guard.stdin.close()
        self._guard.wait()
        return self.wait()


class Server:
    """A subclass writes `launch`, and often `prepare` and `ready`. It is a context manager."""

    heavy = False
    """Costly to start: a plugin's tests on it then stay in one xdist worker."""
    stop_signal = signal.SIGTERM
    start_timeout = 120

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"ackwire-{type(self).__name__.lower()}-"))
        self.port = free_port()
        self.children = []
        self._prepared = False

    def prepare(self):
        """Once, before the first start: write the configuration, format the storage."""

    def launch(self):
        """At every start: call `spawn`, for the server itself last."""
        raise NotImplementedError

    def ready(self):
        """Asked until it is true. An exception counts as not yet."""
        return accepts(self.port)

    def provision(self):
        """Once, after the first start: create users and the like."""

    def spawn(self, command, env=None, **keywords):
        """`env` adds to ours. Other keywords, such as `user`, are those of `Popen`."""
        env = os.environ | {name: str(value) for name, value in (env or {}).items()}
        with (self.folder / "server.log").open("ab") as log:
            child = Child(command, env=env, cwd=self.folder, stdout=log, stderr=log, **keywords)
        self.children.append(child)
        return child

    @property
    def running(self):
        return bool(self.children) and self.children[-1].poll() is None

    @property
    def pid(self):
        return self.children[-1].pid

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def start(self):
        """Does nothing if it is running."""
        if self.running:
            return self
        self.kill()
        first = not self._prepared
        try:
            if first:
                self.prepare()
            self.launch()
            self._wait_until_ready()
            if first:
                self.provision()
        except BaseException:
            self.kill()
            raise
        self._prepared = True
        return self

    def _wait_until_ready(self):
        name, last_error = type(self).__name__, None

        def up():
            nonlocal last_error
            if not self.running:
                raise RuntimeError(f"{name} ended while starting:\n{self.log()[-4000:]}")
            try:
                return self.ready()
            except Exception as error:
                last_error = error
                return False

        wait_until(up, lambda: f"{name}: {last_error!r}\n{self.log()[-4000:]}", self.start_timeout)

    def stop(self):
        """Shut down in good order. The data and the ports stay."""
        while self.children:
            self.children.pop().end(self.stop_signal)

    def kill(self):
        while self.children:
            self.children.pop().end()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()
