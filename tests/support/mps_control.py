"""A stand-in nvidia-cuda-mps-control, with the replies and the faults of release 535, or of 555
where the pipe folder has a file `555`. Only that has the option for several users, and a server's status.

It exits 0 on a rejected command, rounds memory limits down to whole G, logs every call, leaves an orphan on
`-d`, and makes `quit` wait for the clients. Tests steer it through files in the pipe folder: `alive` is the
daemon, `clients` lists the client PIDs of its one server, `broken` fails a start, `rejects` names a limit
that it does not take, `busy` lists how the next commands are dropped, as they are while someone else runs
the program, `status` is the server's, and `commands` records what it was told.
"""

import os
import sys
import time
from pathlib import Path

SERVER = "77"
pipe = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
alive = pipe / "alive"
clients = pipe / "clients"
rejects = pipe / "rejects"
busy = pipe / "busy"
status = pipe / "status"
is_555 = (pipe / "555").exists()


def append(path, line):
    with path.open("a") as file:
        print(line, file=file)


def start():
    if alive.exists():
        sys.exit("An instance of this daemon is already running")
    if (pipe / "broken").exists():
        sys.exit(1)
    for limit in pipe.glob("limit-*"):
        limit.unlink()
    alive.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    if os.fork() == 0:
        (pipe / "pid").write_text(str(os.getpid()))
        while alive.exists():
            time.sleep(0.05)
        os._exit(0)


def quit_daemon(arguments):
    deadline = time.monotonic() + (int(arguments[1]) if arguments else 3600)
    while clients.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    alive.unlink()
    sys.exit(clients.exists())


def set_or_get_limit(verb, arguments):
    action, _, name = verb.partition("_")
    if not name.startswith("default_") and not (arguments[0] == SERVER and clients.exists()):
        print(f"Server {arguments[0]} not found")
        return
    value = arguments.pop() if action == "set" else None
    stored = pipe / "-".join(("limit", name, *arguments))
    if value and not (rejects.exists() and rejects.read_text() in name):
        stored.write_text(value.removesuffix("M"))
    number = int(stored.read_text()) if stored.exists() else None
    if name.endswith("percentage"):
        print(float(number or 100))
    elif number and action == "get":
        print(f"{number // 1024}G" if number >= 1024 else f"{number}M")


def main():
    # 535 takes any other arguments as none.
    if sys.argv[1:] == ["-d"] or (sys.argv[1:] == ["-d", "-multiuser-server"] and is_555):
        start()
        append(pipe / "commands", " ".join(["start", *sys.argv[2:]]))
        return
    command = sys.stdin.read().strip()
    if not alive.exists():
        sys.exit("Cannot find MPS control daemon process")
    if busy.exists() and (drops := busy.read_text().split()):
        busy.write_text(" ".join(drops[1:]))
        if drops[0] == "error":
            print("Cannot send command to MPS control daemon process")
        sys.exit(drops[0] == "error")
    append(Path(os.environ["CUDA_MPS_LOG_DIRECTORY"], "control.log"), f"Cmd:{command}".ljust(286))
    if not command.startswith("get_"):
        append(pipe / "commands", command)
    verb, *arguments = command.split() or [""]
    if verb == "quit":
        quit_daemon(arguments)
    elif verb == "get_server_list":
        print(SERVER if clients.exists() else "", end="")
    elif verb == "get_server_status" and is_555:
        print(status.read_text() if status.exists() else "ACTIVE")
    elif verb == "get_client_list":
        print(clients.read_text() if clients.exists() else f"Server {arguments[0]} not found")
    elif verb.endswith(("active_thread_percentage", "device_pinned_mem_limit")):
        set_or_get_limit(verb, arguments)
    else:
        print(f'Unknown command "{verb}"')


main()
