"""This module decides which certificates the webhook has, and which of them it serves.

Each is self-signed, and the API server is told to trust them all. A new one is served only once it has been
trusted for a while, and the old one is trusted until it expires, so a renewal fails no call.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

LIFE = timedelta(days=365)
RENEW_BEFORE = timedelta(days=120)
_CLOCK_SKEW = timedelta(hours=1)


class Certificate(NamedTuple):
    expires: datetime
    public: bytes  # PEM
    whole: bytes  # with the key


def new(host: str, now: datetime, life: timedelta = LIFE) -> Certificate:
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"nvdp-{serial:x}")])
    public = (
        x509.CertificateBuilder(name, name, key.public_key(), serial, now - _CLOCK_SKEW, now + life)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    encoding = serialization.Encoding.PEM
    private = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pem = public.public_bytes(encoding)
    return Certificate(public.not_valid_after_utc, pem, pem + private)


def read(texts: Iterable[bytes], host: str) -> list[Certificate]:
    """Those that are whole and are this host's, the oldest first."""
    found = []
    for whole in texts:
        with suppress(ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound):
            public = x509.load_pem_x509_certificate(whole)
            hosts = public.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            has_key = serialization.load_pem_private_key(whole, None).public_key() == public.public_key()
            if has_key and host in hosts.get_values_for_type(x509.DNSName):
                pem = public.public_bytes(serialization.Encoding.PEM)
                found.append(Certificate(public.not_valid_after_utc, pem, whole))
    return sorted(found)


def renewed(stored: Sequence[Certificate], host: str, now: datetime) -> list[Certificate]:
    valid = [each for each in stored if each.expires > now]
    return valid if valid and valid[-1].expires - now > RENEW_BEFORE else [*valid, new(host, now)]


def to_serve(valid: Sequence[Certificate], long_trusted: Iterable[Certificate]) -> Certificate:
    return max(set(valid).intersection(long_trusted), default=valid[0])
