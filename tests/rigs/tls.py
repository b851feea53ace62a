"""A throwaway certificate authority, with a server's and a client's certificate as PEM files."""

from pathlib import Path

import trustme


class Certificates:
    """The server's certificate is for `names`. `other_ca` signed nothing here."""

    def __init__(self, folder, names=("localhost", "127.0.0.1")):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        self.ca = self._write("ca", authority.cert_pem)
        self.other_ca = self._write("other-ca", trustme.CA().cert_pem)
        self.server_cert, self.server_key = self._issue("server", authority, names)
        self.client_cert, self.client_key = self._issue("client", authority, ["client"])

    def _issue(self, role, authority, names):
        leaf = authority.issue_cert(*names, common_name=names[0])
        certificate = self._write(role, leaf.cert_chain_pems[0])
        return certificate, self._write(f"{role}-key", leaf.private_key_pem)

    def _write(self, name, blob):
        path = self._folder / f"{name}.pem"
        blob.write_to_path(path)
        return path
