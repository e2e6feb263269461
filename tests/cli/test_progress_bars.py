import io
import json
import os
import pty
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from modelops.cli import progress_bars
from tests.support.command_line import COMMAND
from tests.support.servers import wait_for

SHOW_CURSOR = "\x1b[?25h"


class Screen:
    """A terminal, and all that has been written to it."""

    def __init__(self):
        self.reader, self.writer = pty.openpty()
        self._seen = b""

    def text(self):
        while select.select([self.reader], [], [], 0.05)[0]:
            self._seen += os.read(self.reader, 65536)
        return self._seen.decode(errors="replace")

    def wait_for(self, text):
        wait_for(lambda: text in self.text(), f"{text!r} on the terminal")


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Screen()
    with open(screen.writer, "w") as screen.file, open(screen.reader):
        yield screen


@pytest.mark.slow
def test_slow_download_shows_a_bar_on_a_terminal_and_keeps_stdout_clean(screen):
    torch.save({"w": torch.zeros(3)}, content := io.BytesIO())
    head = f"HTTP/1.1 200 OK\r\nContent-Length: {content.tell()}\r\nConnection: close\r\n\r\n".encode()
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        command = [*COMMAND, "pull", f"http://127.0.0.1:{server.getsockname()[1]}/w.pt", "--output", "out", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=screen.file) as process:
            with server.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(head)
                screen.wait_for("Downloading")
                connection.sendall(content.getvalue())
            reply = json.load(process.stdout)
    assert Path(reply["checkpoint"]).read_bytes() == content.getvalue()


def test_bar_follows_the_work_and_an_error_gives_the_terminal_back(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen.file)
    with pytest.raises(KeyboardInterrupt), progress_bars.show_progress("Counting", 7, "items") as advance:
        advance(2)
        screen.wait_for("2/7")
        advance(3)
        screen.wait_for("5/7")
        raise KeyboardInterrupt
    assert sys.stderr is screen.file
    assert SHOW_CURSOR in screen.text().rpartition("5/7")[2]


def test_work_that_ends_first_shows_no_bar(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen.file)
    monkeypatch.setattr(progress_bars, "_SECONDS_BEFORE_BAR", 600)
    with progress_bars.show_progress("Counting", 7, "items") as advance:
        advance(7)
    assert screen.text() == ""


def test_a_log_gets_a_line_now_and_then(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress_bars, "_SECONDS_BETWEEN_LINES", 0.01)
    with progress_bars.show_progress("Counting", 8, "items") as advance:
        advance(2)
        wait_for(lambda: "Counting: 25%\n" in log.getvalue(), "a line in the log")
