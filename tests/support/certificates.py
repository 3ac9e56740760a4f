"""A certificate authority of the tests' own."""

from types import SimpleNamespace

import trustme


def write_certificates(folder):
    """Paths of PEM files: the authority, a server on loopback, a client, and a client of another authority."""
    authority = trustme.CA()
    paths = {"ca": folder / "ca.pem"}
    authority.cert_pem.write_to_path(paths["ca"])
    for name, issued in (
        ("server", authority.issue_cert("127.0.0.1", "localhost")),
        ("client", authority.issue_cert("client.test")),
        ("stranger", trustme.CA().issue_cert("client.test")),
    ):
        for suffix, pem in (("cert", issued.cert_chain_pems[0]), ("key", issued.private_key_pem)):
            paths[f"{name}_{suffix}"] = folder / f"{name}_{suffix}.pem"
            pem.write_to_path(paths[f"{name}_{suffix}"])
    return SimpleNamespace(**paths)
