"""Questions to a scheduler over its local socket."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from spectre_runtime.link.transport import control

REMEMBERING_SERVER = """
import sys
from spectre_runtime.link.transport import control
topics = []
control.serve(sys.argv[1], lambda topic, body: topics.append(topic) or " ".join(topics).encode())
print(flush=True)
input()
"""


def test_a_socket_is_listed_and_outlives_a_failure_and_a_hang_up(tmp_path):
    name = control.console_name(tmp_path)
    assert control.ask(name) is None
    control.serve(name, lambda topic, body: {"echo": body}[topic])
    assert name in control.listening_names("console")
    assert name not in control.listening_names("drafter")
    assert control.ask(name, "unknown") is None
    with socket.socket(socket.AF_UNIX) as impatient:
        impatient.connect(f"\0{name}")
    assert control.ask(name, "echo", b"two\nlines") == b"two\nlines"
    with pytest.raises(OSError, match="in use"):
        control.serve(name, lambda *_: b"")


def test_a_process_of_another_user_is_asked_nothing(tmp_path, monkeypatch):
    name, topics = control.console_name(tmp_path), []
    control.serve(name, lambda topic, body: topics.append(topic) or b"answer")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert (control.ask(name), topics) == (None, [])
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(10)
        stranger.connect(f"\0{name}")
        assert stranger.recv(1) == b""


def test_a_change_that_timed_out_is_not_made_later(tmp_path, monkeypatch):
    name = control.console_name(tmp_path)
    argv = [sys.executable, "-c", REMEMBERING_SERVER, name]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            with monkeypatch.context() as patch:
                patch.setattr(control, "_ANSWER_S", 0.1)
                assert control.ask(name, "set") is None
            server.send_signal(signal.SIGCONT)
            assert control.ask(name, "status") == b"status"
        finally:
            server.kill()
