"""This module draws the result of `nvdp quota --check`."""

from collections.abc import Iterator

from nvdp.cli.render.tables import table
from nvdp.cli.render.words import counted
from nvdp.fleet.quota.document import AuditDocument


def sections(document: AuditDocument) -> Iterator[str]:
    if document.open:
        rows = ((entry.namespace, ", ".join(entry.quotas), ", ".join(entry.names)) for entry in document.open)
        yield table("NAMESPACE QUOTAS OPEN", rows)
    else:
        names = counted(len(document.names), "GPU name")
        yield f"Checked {names} in {counted(len(document.checked), 'namespace')}: none is open."
