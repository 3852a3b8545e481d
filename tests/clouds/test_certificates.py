"""A private authority is named as the cause, and the variable that the advice names cures it."""

import ssl

import pytest

from gpufleet.errors import StoreError
from gpufleet.store.s3 import S3Objects
from tests.support.certificates import self_signed

VARIABLES = {"aws": "AWS_CA_BUNDLE", "gcp": "SSL_CERT_FILE", "oci": "OCI_CLI_CERT_BUNDLE"}


@pytest.fixture
def with_tls(tmp_path, monkeypatch):
    """Turns a running simulator into an HTTPS server, and gives its new address."""
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)

    def secure(server, **traits):
        certificate, key = self_signed(**traits)
        (tmp_path / "root.pem").write_bytes(certificate)
        (tmp_path / "key.pem").write_bytes(key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "root.pem", tmp_path / "key.pem")
        server._listener.socket = context.wrap_socket(server._listener.socket, server_side=True)
        return server.endpoint.replace("http:", "https:")

    return secure


@pytest.mark.parametrize(("cloud", "variable"), VARIABLES.items())
def test_the_advice_names_the_variable_that_helps(
    harness_for, with_tls, tmp_path, monkeypatch, cloud, variable
):
    harness = harness_for(cloud)
    harness.configure({"endpoint": with_tls(harness.server)})
    assert f"is not trusted. Set {variable} to" in harness.sync().errors[0]
    monkeypatch.setenv(variable, str(tmp_path / "typo.pem"))
    assert f"{variable} does not name a readable" in harness.another_fleet().sync()[0].errors[0]
    monkeypatch.setenv(variable, str(tmp_path / "root.pem"))
    assert harness.another_fleet().sync()[0].errors == ()


@pytest.mark.parametrize(
    ("traits", "cause"),
    [({"address": "127.0.0.2"}, "is for another host"), ({"days_left": -1}, "has expired")],
)
def test_a_trusted_certificate_that_is_wrong_is_not_called_untrusted(
    harness_for, with_tls, tmp_path, monkeypatch, traits, cause
):
    monkeypatch.setenv("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", str(tmp_path / "root.pem"))
    harness = harness_for("gcp")
    harness.configure({"endpoint": with_tls(harness.server, **traits)})
    assert cause in harness.sync().errors[0]


def test_the_store_names_it_too(backplane, with_tls, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", with_tls(backplane))
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    with pytest.raises(StoreError, match=r"not trusted\. Set AWS_CA_BUNDLE"):
        S3Objects(f"s3://{backplane.bucket}/fleet").get("heads/any")
