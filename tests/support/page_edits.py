"""Rewrites the passages of the manual that still show a cluster of one node, for the tests on three.

An edit does nothing once its page has the new text, and should then be deleted.
"""

from tests import PROJECT

_OFFER = (
    """\
RESOURCE            NODES   CAPACITY   HEALTHY   ALIAS-OF
nvidia.com/gpu      1       2          2         -
nvidia.com/gpu-t4   1       2          2         nvidia.com/gpu
""",
    """\
RESOURCE              NODES   CAPACITY   HEALTHY   ALIAS-OF
nvidia.com/gpu        3       10         10        -
nvidia.com/gpu-a100   1       4          4         nvidia.com/gpu
nvidia.com/gpu-t4     1       4          4         nvidia.com/gpu
""",
)
_USAGE = (
    """\
RESOURCE            NODES   CAPACITY   HEALTHY   REQUESTED   FREE   PENDING   UNIT
nvidia.com/gpu      1       2          2         2           0      0         cards
nvidia.com/gpu-t4   1       2          2         1           0      0         alias of nvidia.com/gpu
""",
    """\
RESOURCE              NODES   CAPACITY   HEALTHY   REQUESTED   FREE   PENDING   UNIT
nvidia.com/gpu        3       10         10        2           8      0         cards
nvidia.com/gpu-a100   1       4          4         0           4      0         alias of nvidia.com/gpu
nvidia.com/gpu-t4     1       4          4         1           2      0         alias of nvidia.com/gpu
""",
)
EDITS = {
    "docs/tutorial.md": [
        (
            "of one node, with two simulated T4 cards. Throughout the\n",
            "of three nodes with simulated cards: four T4s, four A100s,\n"
            "and an RTX 3090 beside an RTX 4090. Throughout the ",
        ),
        (
            "1 GPU node: 1 reporting, 0 with a problem.",
            "warning   node-3   -      the alias nvidia.com/gpu-rtx3090 is not offered\n\n"
            "3 GPU nodes: 3 reporting, 1 with a problem.",
        ),
        _OFFER,
        (
            "The same two cards now have two names. ",
            "The node with two models gets no alias, and on the others each card now has two names.\n",
        ),
        _USAGE,
        (
            "but none of it is free, because `old` has the other card.",
            "but just two of its four cards are free, because `old` has one.",
        ),
    ],
    "docs/tenants.md": [_USAGE, ("on node-1, 2 of 2 are in use", "on node-1, 4 of 4 are in use")],
    "docs/operations.md": [
        ("2          2         yes", "4          4         yes"),
        ("1 GPU node: 1 reporting, 1 with a problem.", "3 GPU nodes: 3 reporting, 2 with a problem."),
    ],
    "docs/migration.md": [
        ("under a running GPU pod, and", "under running GPU pods, and"),
        (
            "one real node with two simulated T4 cards, and a stand-in for the stock\nplugin",
            "three real nodes with simulated cards (four T4s, four A100s, and an\n"
            "RTX 3090 beside an RTX 4090), and a stand-in for the stock plugin",
        ),
        ("--strict --config-file stock-values.yaml\n", "--config-file stock-values.yaml\n"),
        (
            "nvidia.com/gpu   2        2       -\n\nNothing would break.",
            "nvidia.com/gpu   8        8       -\n\nIn all: 1 node could not be judged.",
        ),
        (
            "that it cannot judge without them. If",
            "that it cannot judge by them, such as one with two models. In a pipeline, `--strict` fails on\n"
            "those and on anything that would break. If",
        ),
        (
            "nvidia.com/gpu   1       2          2         -",
            "nvidia.com/gpu   1       4          4         -",
        ),
        (
            "1 GPU node: 1 reporting, 0 with a problem.\n```",
            "3 GPU nodes: 3 reporting, 0 with a problem.\n```",
        ),
        (
            "--strict --config-file stock-values.yaml --alias 'gpu-{model}' &&\n",
            "--config-file stock-values.yaml --alias 'gpu-{model}'\n```\n\n"
            "```text\nIn all: 1 node could not be judged.\n```\n\n"
            "Go on if that last line names nothing that would break:\n\n```sh\n",
        ),
        ("Nothing would break.\n\nRESOURCE", "RESOURCE"),
        _OFFER,
        ("offers no alias, and the plan says so.", "offers no alias, and the status says so."),
        (
            "nvidia.com/gpu      2        2       -\nnvidia.com/gpu-t4   2 ",
            "nvidia.com/gpu      8        8       -\nnvidia.com/gpu-t4   4 ",
        ),
        ("Checked 2 GPU names", "Checked 3 GPU names"),
    ],
}


def edited(page):
    text = (PROJECT / page).read_text()
    for old, new in EDITS.get(page, ()):
        text = text.replace(old, new)
    return text
