"""`nvdp health clear`"""

from nvdp.cli import arguments
from nvdp.daemon import control


def parser() -> arguments.Parser:
    text = "Tell the running daemon to forget a GPU's faults. One that still holds comes back at once."
    parser = arguments.Parser("health", text, "clear GPU")
    parser.add_argument("action", choices=["clear"], metavar="clear", help="the one action")
    parser.add_argument("gpu", metavar="GPU", help="an index, a UUID, a PCI address, or all")
    parser.state_dir_flag()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    cleared = control.ask(found.state_dir, {"command": "clear", "gpu": found.gpu})["cleared"]
    print(
        "\n".join(f"{uuid}: cleared {why}" for uuid, why in cleared.items()) or "There was no fault to clear."
    )
