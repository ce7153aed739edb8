"""This module connects through the user's own kubectl, so that any kubeconfig that it takes works for nvdp.

One `kubectl proxy` serves the whole command. A kubectl for each page would run an exec plugin's login
a hundred times on a large cluster.
"""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from nvdp.support.errors import InputError, MachineError, one_line


class Proxy(NamedTuple):
    socket: Path
    server: str
    namespace: str | None  # the context's


@contextmanager
def proxy(program: str, kubeconfig: str | None, context: str | None, *, writes: bool) -> Iterator[Proxy]:
    kubectl = [program, f"--kubeconfig={kubeconfig or ''}", f"--context={context or ''}"]
    shown = subprocess.run([*kubectl, "config", "view", "--minify", "-o", "json"], capture_output=True)
    if shown.returncode:
        problem = one_line(shown.stderr.decode(errors="replace").strip().removeprefix("error: "))
        raise InputError(f"kubectl cannot use the kubeconfig: {problem}; see `kubectl config get-contexts`")
    config = json.loads(shown.stdout)
    server = config["clusters"][0]["cluster"]["server"] if config["clusters"] else None
    if not server:
        raise InputError("the kubeconfig's context names no server; see `kubectl config get-contexts`")
    # Only a login plugin gets the terminal. kubectl's own prompt for a password would not be seen.
    logs_in = any("exec" in entry["user"] for entry in config["users"] or ())

    with ExitStack() as stack:
        # The proxy acts with the user's credentials, so it listens where only the user can reach it.
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nvdp-")), "api")
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        rejected = "PUT|DELETE" if writes else "POST|PUT|PATCH|DELETE"
        flags = [f"--unix-socket={socket}", "--append-server-path", f"--reject-methods=^({rejected})$"]
        process = stack.enter_context(
            subprocess.Popen(
                [*kubectl, "proxy", *flags],
                stdin=None if logs_in else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                preexec_fn=_ignore_interrupts if writes else None,
            )
        )
        stack.callback(process.kill)
        assert process.stdout
        process.stdout.readline()  # it prints one line once it listens
        if not socket.exists():
            raise MachineError("`kubectl proxy` did not start; mend what it reports above")
        yield Proxy(socket, server, config["contexts"][0]["context"].get("namespace"))


def _ignore_interrupts() -> None:
    """Ctrl-C reaches the proxy too, and the command still needs it to withdraw its request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
