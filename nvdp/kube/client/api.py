"""This is the commands' client of the API server: typed objects in pages, and errors that say what to do.

nvdp has no credential code. kubectl makes the connection where the user has it, and lightkube otherwise.
lightkube skips the kubeconfig fields that it does not know, and would so act as another user or bypass a
proxy; such a kubeconfig is refused here.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import yaml

from nvdp.kube import objects
from nvdp.kube.client import kubectl
from nvdp.kube.client.eviction_request import BUDGET_CAUSE, POD_IS_GONE, eviction_of
from nvdp.kube.objects import Quantity
from nvdp.support.errors import InputError, MachineError, NvdpError, one_line, quoted

try:
    import httpx2
    from lightkube import ApiError, Client, KubeConfig, SingleConfig
    from lightkube.config.models import User
    from lightkube.generic_resource import create_global_resource, create_namespaced_resource
    from lightkube.utils.quantity import parse_quantity

    from nvdp.kube.client.lightkube_clients import LenientParams, PatientClient
except ImportError:
    raise MachineError(
        "the API server needs nvdp's `cluster` extra; in its checkout, run pip install '.[cluster]'"
    ) from None

T = TypeVar("T")
_PAGE = 500
_TIMEOUT = httpx2.Timeout(60, connect=10)
_LOGIN_TIMEOUT = httpx2.Timeout(300)  # the first answer through kubectl may wait for a login in a browser
_HONOURED_BY_LIGHTKUBE = {
    *("server", "certificate-authority", "certificate-authority-data", "insecure-skip-tls-verify"),
    *("client-certificate", "client-certificate-data", "client-key", "client-key-data"),
    *("token", "tokenFile", "username", "password", "exec", "extensions", "disable-compression"),
}
_GET_KUBECTL = "put kubectl on PATH, and nvdp connects through it"


class Forbidden(MachineError):
    """The user is known, but lacks a right."""

    def __init__(self, lack: str, fix: str = "ask for a role that grants it") -> None:
        super().__init__(f"{lack}; {fix}")
        self.lack = lack


class NotFound(MachineError):
    """There is no such object, or the API server has no such kind."""


class Kind(NamedTuple, Generic[T]):
    name: str
    plural: str
    decoded_as: type[T]
    group: str = ""
    namespaced: bool = True

    def resource(self) -> Any:
        return _resource(self.group, self.name, self.plural, self.namespaced)


NODES = Kind("Node", "nodes", objects.ApiNode, namespaced=False)
NAMESPACES = Kind("Namespace", "namespaces", objects.Namespace, namespaced=False)
PODS = Kind("Pod", "pods", objects.Pod)
QUOTAS = Kind("ResourceQuota", "resourcequotas", objects.ResourceQuota)
POLICIES = Kind(
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
    objects.Object,
    group="admissionregistration.k8s.io",
    namespaced=False,
)
CONTROLLERS = {
    name: Kind(name, f"{name.lower()}s", objects.Controller, group)
    for name, group in objects.CONTROLLER_GROUPS.items()
}


class Api:
    def __init__(self, client: Client, server: str, remedy: str, progress: Callable[[str], None]) -> None:
        self.namespace = client.config.context.namespace  # None if the context names none
        self._client = client
        self._server = server
        self._remedy = remedy
        self._progress = progress

    def list(
        self,
        kind: Kind[T],
        namespace: str | None = None,
        selector: str | None = None,
        node: str | None = None,
    ) -> Iterator[T]:
        """Across the cluster unless a namespace is given. `node` chooses among pods."""
        scope = (namespace or "*") if kind.namespaced else None
        # lightkube writes a key without a value as it stands, so the API server parses the selector.
        labels: Any = {selector: None} if selector else None
        fields: Any = {"spec.nodeName": node} if node else None
        with self._explained("list", kind.plural, namespace):
            items = self._client.list(
                kind.resource(), namespace=scope, labels=labels, fields=fields, chunk_size=_PAGE
            )
            for count, item in enumerate(items, 1):
                yield _decode(item, kind)
                if count % _PAGE == 0:
                    self._progress(f"reading {kind.plural}: {count:,}")
        self._progress("")

    def get(self, kind: Kind[T], namespace: str | None, name: str) -> T:
        with self._explained("get", kind.plural, namespace):
            return _decode(self._client.get(kind.resource(), name, namespace=namespace), kind)

    def patch(self, kind: Kind[T], name: str, patch: dict[str, Any], *, status: bool = False) -> T:
        """A strategic merge patch of an object that has no namespace. Gives the object after it."""
        resource, plural = kind.resource(), kind.plural
        if status:
            resource, plural = resource.Status, f"{plural}/status"
        with self._explained("patch", plural, None):
            return _decode(self._client.patch(resource, name, patch), kind)

    def evict(self, pod: objects.Pod) -> str | None:
        """Gives the refusal of a disruption budget. A pod that has gone already counts as evicted."""
        from lightkube.resources.core_v1 import PodEviction  # slow to import, and only one command evicts

        namespace = pod.metadata.namespace
        with self._explained("create", "pods/eviction", namespace):
            try:
                eviction: Any = PodEviction.from_dict(eviction_of(pod))
                self._client.create(eviction, pod.metadata.name, namespace=namespace)
            except ApiError as error:
                causes = (error.status.details and error.status.details.causes) or ()
                if budgets := [str(cause.message) for cause in causes if cause.reason == BUDGET_CAUSE]:
                    return one_line("; ".join(budgets))
                if error.status.reason not in POD_IS_GONE:
                    raise
        return None

    @contextmanager
    def _explained(self, verb: str, resource: str, namespace: str | None) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            where = f"in the namespace {namespace}" if namespace else "across the cluster"
            message = one_line(str(error.status.message).strip())
            match error.response.status_code:
                case 400:
                    raise InputError(f"the API server refuses the request: {message}") from error
                case 401:
                    raise MachineError(f"the API server says: {message}; log in again") from error
                case 403 if "impersonate" in message:
                    raise MachineError(f"the API server says: {message}; check the kubeconfig") from error
                case 403 if "denied" in message:  # by an admission policy or webhook, and not by RBAC
                    raise MachineError(f"the API server says: {message}") from error
                case 403:
                    raise Forbidden(f"not allowed to {verb} {resource} {where}") from error
                case 404:
                    raise NotFound(f"the API server at {self._server} says: {message}") from error
                case 429:
                    raise MachineError(
                        f"the API server is busy, and stays so ({message}); try again later"
                    ) from error
            if error.status.kind == "Status":
                raise MachineError(f"the API server says: {message}; try again") from error
            raise self._unreachable(message) from error  # kubectl or another proxy has answered
        except Exception as error:  # network, TLS and credential plugins each have their own
            raise self._unreachable(one_line(str(error) or repr(error))) from error

    def _unreachable(self, cause: str) -> MachineError:
        return MachineError(f"cannot reach the API server at {self._server} ({cause}); {self._remedy}")


@contextmanager
def connect(
    kubeconfig: str | None,
    context: str | None,
    progress: Callable[[str], None] = lambda _: None,
    *,
    writes: bool = False,
) -> Iterator[Api]:
    program = shutil.which("kubectl")
    files = _kubeconfig_files(kubeconfig)
    config = None
    try:
        config = _read_with_lightkube(files, context)
    except InputError:
        if not (program and files):
            raise
    remedy = "check the kubeconfig and --context"
    with ExitStack() as stack:
        # kubectl sends no credentials over plain HTTP, and a pod's own account needs no kubectl.
        if config and not (program and files and config.cluster.server.startswith("https:")):
            server = config.cluster.server
            client = _direct_client(config)
            if config.user and config.user.exec:
                remedy += f"; if the login plugin is at fault, {_GET_KUBECTL}"
        else:
            assert program
            proxy = stack.enter_context(
                kubectl.proxy(program, kubeconfig and str(files[0]), context, writes=writes)
            )
            server = proxy.server
            transport = httpx2.HTTPTransport(uds=str(proxy.socket))
            client = PatientClient(
                _with_user(KubeConfig.from_server("http://localhost", proxy.namespace).get()),
                LenientParams(_LOGIN_TIMEOUT, transport=transport),
            )
        stack.enter_context(closing(client))
        stack.callback(progress, "")
        yield Api(client, server, remedy, progress)


def _kubeconfig_files(given: str | None) -> list[Path]:
    """Empty in a pod that has no kubeconfig."""
    listed = [given] if given else (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = dict.fromkeys(map(os.path.expanduser, listed))
    files = [Path(path) for path in paths if os.path.isfile(path)]
    if not files and (given or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise InputError(f"no kubeconfig at {os.pathsep.join(listed)}; give --kubeconfig or set KUBECONFIG")
    return files


def _read_with_lightkube(files: list[Path], context: str | None) -> SingleConfig:
    if len(files) > 1:
        raise InputError(f"KUBECONFIG lists several files; give one with --kubeconfig, or {_GET_KUBECTL}")
    with _usable_kubeconfig():
        if not files:
            return _with_user(KubeConfig.from_service_account().get())
        document = yaml.safe_load(files[0].read_bytes())
        kubeconfig = KubeConfig.from_dict(document, fname=files[0])
        if context and context not in kubeconfig.contexts:
            raise InputError(
                f"no context {quoted(context)}; the kubeconfig has {', '.join(kubeconfig.contexts)}"
            )
        config = _with_user(kubeconfig.get(context))
        entries = [
            entry[part]
            for part, name in (("cluster", config.context.cluster), ("user", config.context.user))
            for entry in document.get(f"{part}s", ())
            if entry["name"] == name
        ]
    ignored = [key for entry in entries for key in entry if entry[key] and key not in _HONOURED_BY_LIGHTKUBE]
    ignored += [
        "a relative tokenFile" for entry in entries if not os.path.isabs(entry.get("tokenFile") or "/")
    ]
    if ignored:
        raise InputError(
            f"the kubeconfig has {', '.join(ignored)}, which only kubectl honours; {_GET_KUBECTL}"
        )
    return config


def _with_user(config: SingleConfig | None) -> SingleConfig:
    """lightkube insists on a user, even one without credentials."""
    assert config
    return config._replace(user=config.user or User())


def _direct_client(config: SingleConfig) -> Client:
    with _usable_kubeconfig():
        return PatientClient(config, LenientParams(_TIMEOUT))


@contextmanager
def _usable_kubeconfig() -> Iterator[None]:
    try:
        yield
    except NvdpError:
        raise
    except Exception as error:  # lightkube lets through whatever a malformed file causes
        # A YAML error quotes the line, which may hold a token.
        problem = "it is not YAML" if isinstance(error, yaml.YAMLError) else one_line(repr(error))
        raise InputError(f"cannot use the kubeconfig ({problem}); mend it, or {_GET_KUBECTL}") from error


@cache  # lightkube refuses to make one kind twice
def _resource(group: str, name: str, plural: str, namespaced: bool) -> Any:
    """Untyped resources skip building lightkube's models, and accept fields of any Kubernetes release."""
    create = create_namespaced_resource if namespaced else create_global_resource
    return create(group, "v1", name, plural)


def _decode(item: bytes | msgspec.Raw, kind: Kind[T]) -> T:
    return msgspec.json.decode(item, type=kind.decoded_as, dec_hook=lambda _, text: parse_amount(str(text)))


@lru_cache(maxsize=1024)
def parse_amount(text: str) -> Quantity:
    try:
        return Quantity(parse_quantity(text) or 0)
    except ValueError:  # the API server has checked its form, so it is too large for the parser
        return Quantity(sys.maxsize)
