"""This module turns a kubeconfig, or a pod's own account, into an HTTP client for the API server.

kubectl makes a command's connection where the user has it, and lightkube reads the credentials otherwise.
lightkube skips the fields that it does not know, and could so act as another user; those are refused here.
"""

import os
import shutil
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import yaml
from lightkube import KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.models import User

from nvdp import __version__
from nvdp.kube.client import kubectl
from nvdp.support.errors import InputError, NvdpError, one_line, quoted

_HONOURED = {
    *("server", "certificate-authority", "certificate-authority-data", "insecure-skip-tls-verify"),
    *("proxy-url", "tls-server-name", "extensions", "disable-compression"),
    *("client-certificate", "client-certificate-data", "client-key", "client-key-data"),
    *("token", "tokenFile", "username", "password", "exec"),
}
_HEADERS = {"User-Agent": f"nvdp/{__version__}"}
_COMMAND_TIMEOUT = httpx2.Timeout(60, connect=10)
_LOGIN_SECONDS = 300  # the first answer through kubectl may wait for a login in a browser
_GET_KUBECTL = "put kubectl on PATH, and nvdp connects through it"


class Endpoint(NamedTuple):
    http: httpx2.Client
    server: str
    namespace: str | None  # the context's, if it names one
    remedy: str = "check the kubeconfig and --context"  # for a server that does not answer


def for_program(kubeconfig: str | None, context: str | None, seconds: float) -> Endpoint:
    """Raises InputError. A request fails once the server has been silent for `seconds`."""
    files = _kubeconfig_files(kubeconfig)
    return _direct(files, context, httpx2.Timeout(seconds), "give one with a token or a client certificate")


@contextmanager
def for_command(kubeconfig: str | None, context: str | None, *, writes: bool) -> Iterator[Endpoint]:
    files = _kubeconfig_files(kubeconfig)
    program = shutil.which("kubectl") if files else None  # a pod's own account needs none
    try:
        direct = _direct(files, context, _COMMAND_TIMEOUT, _GET_KUBECTL)
    except InputError:
        if not program:
            raise
    else:
        with direct.http:
            if not (program and direct.server.startswith("https:")):  # kubectl sends no token over plain HTTP
                yield direct
                return
    assert program
    with kubectl.proxy(program, kubeconfig and str(files[0]), context, writes=writes) as proxy:
        transport = httpx2.HTTPTransport(uds=str(proxy.socket))
        with httpx2.Client(
            base_url="http://localhost", headers=_HEADERS, timeout=_LOGIN_SECONDS, transport=transport
        ) as http:
            yield Endpoint(http, proxy.server, proxy.namespace)


def _kubeconfig_files(given: str | None) -> list[Path]:
    """Empty in a pod that has no kubeconfig."""
    listed = [given] if given else (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = dict.fromkeys(map(os.path.expanduser, listed))
    files = [Path(path) for path in paths if os.path.isfile(path)]
    if not files and (given or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise InputError(f"no kubeconfig at {os.pathsep.join(listed)}; give --kubeconfig or set KUBECONFIG")
    return files


def _direct(files: list[Path], context: str | None, timeout: httpx2.Timeout, way_out: str) -> Endpoint:
    if len(files) > 1:
        raise InputError(f"KUBECONFIG lists several files; give one with --kubeconfig, or {way_out}")
    try:
        config, fields = _read(files[0], context) if files else (KubeConfig.from_service_account().get(), {})
        assert config
        if ignored := [key for key, value in fields.items() if value and key not in _HONOURED]:
            raise InputError(
                f"the kubeconfig has {', '.join(ignored)}, which only kubectl honours; {way_out}"
            )
        endpoint = Endpoint(_http(config, fields, timeout), config.cluster.server, config.context.namespace)
    except NvdpError:
        raise
    except Exception as error:  # lightkube lets through whatever a malformed file causes
        # A YAML error quotes the line, which may hold a token.
        problem = "it is not YAML" if isinstance(error, yaml.YAMLError) else one_line(repr(error))
        if not files:
            raise InputError(f"cannot use the pod's service account ({problem}); mount it") from error
        raise InputError(f"cannot use the kubeconfig ({problem}); mend it, or {way_out}") from error
    if "exec" in fields:
        return endpoint._replace(remedy=f"{endpoint.remedy}; if the login plugin is at fault, {way_out}")
    return endpoint


def _read(file: Path, context: str | None) -> tuple[SingleConfig, dict[str, Any]]:
    """With the fields of the context's cluster and user, as the file spells them."""
    document = yaml.safe_load(file.read_bytes())
    kubeconfig = KubeConfig.from_dict(document, fname=file)
    if context and context not in kubeconfig.contexts:
        raise InputError(f"no context {quoted(context)}; the kubeconfig has {', '.join(kubeconfig.contexts)}")
    config = kubeconfig.get(context)
    assert config
    return config, {
        key: value
        for part, name in (("cluster", config.context.cluster), ("user", config.context.user))
        for entry in document.get(f"{part}s", ())
        if entry["name"] == name
        for key, value in entry[part].items()
    }


def _http(config: SingleConfig, fields: dict[str, Any], timeout: httpx2.Timeout) -> httpx2.Client:
    user = config.user or User()
    tls = verify_cluster(config.cluster, user, config.abs_file)
    # Python 3.13 refuses a CA with no keyUsage, as older clusters have. The chain is still verified.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    token_file = user.token_file and Path(config.abs_file(user.token_file))
    name = fields.get("tls-server-name")
    return httpx2.Client(
        base_url=config.cluster.server,
        headers=_HEADERS,
        timeout=timeout,
        verify=tls,
        auth=partial(_with_token, token_file) if token_file else user_auth(user),
        proxy=fields.get("proxy-url") or None,
        event_hooks={"request": [lambda request: request.extensions.update(sni_hostname=name)]},
    )


def _with_token(file: Path, request: httpx2.Request) -> httpx2.Request:
    """It is read each time. A token that the kubelet has replaced works on, but is audited as stale."""
    request.headers["Authorization"] = f"Bearer {file.read_text().strip()}"
    return request
