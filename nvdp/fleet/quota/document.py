"""This module types what `nvdp quota --check` prints."""

from nvdp.fleet.documents import Output, WarningDetail


class OpenNamespace(Output):
    namespace: str
    quotas: list[str]
    names: list[str]  # the GPU names that not all its pods are limited in, or whose limit they can pass


class AuditDocument(Output):
    checked: list[str]
    names: list[str]
    open: list[OpenNamespace]
    warning_details: list[WarningDetail]
