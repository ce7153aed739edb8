"""`nvdp capture`"""

from nvdp.cli import arguments, nodes
from nvdp.hardware import catalog


def parser() -> arguments.Parser:
    text = "Print this node's GPUs as JSON, for --node and for bug reports. It includes their UUIDs."
    parser = arguments.Parser("capture", text)
    parser.flag("--node", nodes.NODE_HELP)
    parser.config_flags()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    flags = arguments.settings_of(found, found.config_file).flags
    print(catalog.capture(nodes.read_node(found.node, flags)[0]), end="")
