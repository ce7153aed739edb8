"""`nvdp status`"""

import json

from nvdp.cli import arguments
from nvdp.daemon import control
from nvdp.reporting import status


def parser() -> arguments.Parser:
    parser = arguments.Parser("status", "Ask the running daemon what it offers, who holds it and what waits.")
    parser.output_flag()
    parser.state_dir_flag()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    document = control.ask(found.state_dir, {"command": "status"})
    print(json.dumps(document, indent=2) if found.output == "json" else status.status_tables(document))
