"""A stand-in nvidia-cuda-mps-control. In the pipe folder, `alive` is its daemon, `clients` lists client
PIDs, and `commands` records what it was told."""

import os
import sys
from pathlib import Path

pipe = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
alive, clients = pipe / "alive", pipe / "clients"
command = "start" if sys.argv[1:] == ["-d"] else sys.stdin.read().strip()
if command == "start":
    if (pipe / "broken").exists():
        sys.exit(1)
    alive.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
elif not alive.exists():
    sys.exit("Cannot find MPS control daemon process")
elif command == "quit":
    alive.unlink()
elif clients.exists() and command.startswith(("get_server_list", "get_client_list")):
    print(77 if command == "get_server_list" else clients.read_text())
if not command.startswith("get_"):
    with (pipe / "commands").open("a") as record:
        print(command, file=record)
