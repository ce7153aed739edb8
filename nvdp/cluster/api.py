"""The API server, as plain dictionaries and errors that say what to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from nvdp.support.errors import InputError, MachineError, NvdpError, one_line, quoted

try:
    from lightkube import ApiError, Client, KubeConfig
    from lightkube.generic_resource import create_global_resource, create_namespaced_resource
except ImportError:
    raise MachineError(
        "the API server needs nvdp's `cluster` extra; in its checkout, run pip install '.[cluster]'"
    ) from None

_PAGE = 500
_WATCH_SECONDS = 120
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
# Untyped resources skip building models, and accept fields of any Kubernetes release.
_KINDS: dict[str, Any] = {
    "nodes": create_global_resource("", "v1", "Node", "nodes"),
    "pods": create_namespaced_resource("", "v1", "Pod", "pods"),
    "resourcequotas": create_namespaced_resource("", "v1", "ResourceQuota", "resourcequotas"),
}


class Forbidden(MachineError):
    """The user is known, but lacks a right."""


class Api:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        try:
            config = _kubeconfig(kubeconfig)
            if context and context not in config.contexts:
                raise InputError(
                    f"no context {quoted(context)}; the kubeconfig has {', '.join(config.contexts)}"
                )
            chosen: Any = config.get(context)
            self._server, self._client = chosen.cluster.server, Client(chosen)
        except NvdpError:
            raise
        except Exception as error:  # lightkube lets through whatever a malformed file causes
            raise InputError(
                f"cannot use the kubeconfig ({one_line(repr(error))}); try it with kubectl"
            ) from None

    def each(self, kind: str, namespace: str | None = None) -> Iterator[dict[str, Any]]:
        scope = None if kind == "nodes" else namespace or "*"
        with self._explained("list", kind, namespace):
            yield from self._client.list(_KINDS[kind], namespace=scope, chunk_size=_PAGE)

    def follow_node(self, name: str) -> Iterator[dict[str, Any]]:
        """The node now, and again after each change."""
        with self._explained("watch", "nodes", None):
            yield self._client.get(_KINDS["nodes"], name)
            fields: Any = {"metadata.name": name}
            for _, node in self._client.watch(_KINDS["nodes"], fields=fields, server_timeout=_WATCH_SECONDS):
                yield node

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _explained(self, verb: str, kind: str, namespace: str | None) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            where = f"in the namespace {namespace}" if namespace else "across the cluster"
            if error.status.code == 403:
                raise Forbidden(
                    f"not allowed to {verb} {kind} {where}; ask for a role that grants it"
                ) from None
            fix = "log in again" if error.status.code == 401 else "try again"
            raise MachineError(f"the API server says: {one_line(str(error.status.message))}; {fix}") from None
        except Exception as error:  # network, TLS and credential plugins each have their own
            fix = "check the kubeconfig and --context"
            raise MachineError(
                f"cannot reach the API server at {self._server} ({one_line(str(error))}); {fix}"
            ) from None


def _kubeconfig(given: str | None) -> KubeConfig:
    """As kubectl: the flag, else every file in KUBECONFIG with the first winning, else the pod's account."""
    paths = [given] if given else (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    files = [Path(path).expanduser() for path in paths if os.path.isfile(os.path.expanduser(path))]
    if not files and not given and "KUBERNETES_SERVICE_HOST" in os.environ:
        return KubeConfig.from_service_account()
    if not files:
        raise InputError(f"no kubeconfig at {os.pathsep.join(paths)}; give --kubeconfig or set KUBECONFIG")
    merged: dict[str, Any] = {"clusters": [], "contexts": [], "users": []}
    for file in reversed(files):
        content = yaml.safe_load(file.read_bytes()) or {}
        for kind in ("cluster", "context", "user"):
            for entry in content.get(f"{kind}s") or ():
                merged[f"{kind}s"].append(entry | {kind: _anchored(entry[kind] or {}, file)})
        merged["current-context"] = content.get("current-context") or merged.get("current-context")
    return KubeConfig.from_dict(merged)


def _anchored(entry: dict[str, Any], file: Path) -> dict[str, Any]:
    """A path in a kubeconfig is relative to that file."""
    return entry | {key: str(file.absolute().parent / entry[key]) for key in _PATH_KEYS if entry.get(key)}
