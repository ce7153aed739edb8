from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta

from nvdp.controller.webhook import certificates
from tests.controller.webhook.cluster import SERVICE, TEAM

HOST = f"{SERVICE}.nvdp.svc"


def hooks(cluster):
    return cluster.find("mutatingwebhookconfigurations", SERVICE)["webhooks"]


def is_trusted(cluster, replica):
    (served,) = certificates.read([replica.certificate], HOST)
    return all(served.public in b64decode(hook["clientConfig"]["caBundle"]) for hook in hooks(cluster))


def keep(cluster, whole):
    data = {"v1-0.pem": b64encode(whole).decode()}
    cluster.store("secrets", {"metadata": {"namespace": "nvdp", "name": SERVICE}, "data": data})


def test_replicas_serve_one_certificate_that_goes_with_the_service(cluster):
    first, second = cluster.replica(), cluster.replica()
    assert (first.certificate, first.why_not_ready()) == (second.certificate, None)
    assert is_trusted(cluster, first)
    assert b"PRIVATE KEY" not in b64decode(hooks(cluster)[0]["clientConfig"]["caBundle"])
    for plural in ("secrets", "leases"):
        assert cluster.find(plural, SERVICE)["metadata"]["ownerReferences"][0]["uid"] == "uid-service"


def test_renewal_never_serves_what_is_not_yet_trusted(cluster):
    old = certificates.new(HOST, datetime.now(UTC), timedelta(days=30)).whole
    keep(cluster, old)
    replica = cluster.replica()
    served = []
    for _ in range(60):
        assert is_trusted(cluster, replica)
        served.append(replica.certificate == old)
        cluster.after(1)
    assert (all(served[:20]), served[-1]) == (True, False)


def test_expired_spoilt_or_foreign_certificate_is_replaced(cluster):
    now = datetime.now(UTC)
    expired, foreign = certificates.new(HOST, now - timedelta(days=400)), certificates.new("other", now)
    for whole in (expired.whole, foreign.whole, certificates.new(HOST, now).public, b"spoilt"):
        keep(cluster, whole)
        replica = cluster.replica()
        assert (replica.certificate != whole, is_trusted(cluster, replica)) == (True, True)
        replica.kill()


def test_deleted_secret_and_wiped_bundle_come_back_with_the_same_certificate(cluster):
    replica = cluster.replica()
    before = replica.certificate
    cluster.remove("secrets", cluster.find("secrets", SERVICE))
    wiped = [{"name": hook["name"]} for hook in hooks(cluster)]
    cluster.store("mutatingwebhookconfigurations", {"metadata": {"name": SERVICE}, "webhooks": wiped})
    cluster.after(0)
    assert is_trusted(cluster, replica)
    assert replica.certificate == cluster.replica().certificate == before


def test_pods_with_no_gpu_reach_the_webhook_only_in_closed_namespaces(cluster):
    def condition():
        cluster.after(1)
        return hooks(cluster)[1]["matchConditions"][0]["expression"]

    cluster.replica()
    assert condition() == f'request.namespace in ["{TEAM}"]'
    cluster.remove("resourcequotas", cluster.find("resourcequotas", "gpus"))
    assert condition() == "false"


def test_replica_is_not_ready_until_it_has_registered(cluster):
    cluster.fail(503, only="patch mutatingwebhookconfigurations")
    cluster.after = cluster.workers.advance  # that job fails meanwhile
    replica = cluster.replica()
    assert "register" in replica.why_not_ready()
    cluster.recover()
    cluster.after(6)
    assert replica.why_not_ready() is None
