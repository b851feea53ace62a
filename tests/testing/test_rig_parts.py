"""The test servers and the proxy do what the fault tests rely on."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ackwire.testing import wait_until
from tests.rigs.proxy import Proxy
from tests.rigs.server import HOST, Child, accepts, free_port, program

OWNER = """
import sys, time
from tests.rigs.server import HOST, Child
Child([sys.executable, "-m", "http.server", "--bind", HOST, sys.argv[1]], cwd=sys.argv[2])
time.sleep(600)
"""


def test_a_server_does_not_outlive_tests_that_are_killed(tmp_path):
    port = free_port()
    command = [sys.executable, "-c", OWNER, port, tmp_path]
    owner = Child(command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL)
    wait_until(lambda: accepts(port), "the server")
    owner.end()
    wait_until(lambda: not accepts(port), "the server to end")


def test_a_missing_program_says_how_to_install_it():
    with pytest.raises(RuntimeError, match="Install it with: apt-get install nothing"):
        program("no-such-server", "apt-get install nothing")


def test_a_silent_proxy_passes_neither_bytes_nor_a_close():
    with socket.create_server((HOST, 0)) as listener, Proxy(listener.getsockname()[1]) as proxy:
        with socket.create_connection((HOST, proxy.port)) as client:
            server, _ = listener.accept()
            client.sendall(b"heard")
            assert server.recv(99) == b"heard"
            proxy.silence()
            client.sendall(b"unheard")
        with server:
            server.settimeout(0.2)
            with pytest.raises(TimeoutError):
                server.recv(99)
            proxy.restore()
            server.settimeout(30)
            assert server.recv(99) == b""
