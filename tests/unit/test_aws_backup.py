"""A new master takes from the shared storage only what is ours, and loses nothing that is there."""

import sqlite3

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clustertool.providers.aws.resources.policies import worker_policy
from clustertool.providers.cloud.master.backup.archive import RefusedBackupError, open_backup
from clustertool.providers.cloud.master.backup.signatures import sign, signer_of
from clustertool.store.records import Store
from tests.cloud.policies import decide
from tests.support.backup_archives import change

pytestmark = pytest.mark.timeout(1200)


def test_a_backup_is_opened_only_if_it_is_whole_and_signed_with_a_known_key(tmp_path):
    ours, other = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()

    def opens(key, signers, spoil=lambda path: None):
        path = tmp_path / "store.sqlite"
        path.unlink(missing_ok=True)
        Store(path).close()
        if key:
            sign(path, key)
            db = sqlite3.connect(path)  # as the first release does
            assert db.execute("SELECT * FROM sweeps").fetchall() == []
            db.close()
        spoil(path)
        try:
            open_backup(path, "there", signers)
        except RefusedBackupError as error:
            return str(error)
        return True

    known = [signer_of(ours)]
    assert opens(ours, known) is opens(None, None) is opens(other, None) is True
    assert "changed after" in opens(ours, known, change)
    assert "not known here" in opens(other, known)
    assert "not signed" in opens(None, known)
    assert "damaged" in opens(None, None, lambda path: path.write_bytes(b"?" * 5000))


@pytest.mark.parametrize(
    ("action", "name", "decision"),
    [
        ("GetParameter", "/clustertool/test/1/key", "explicitDeny"),
        ("PutParameter", "/clustertool/test/1/ledger", "explicitDeny"),
        ("GetParametersByPath", "/clustertool", "explicitDeny"),
        ("GetParametersByPath", "/", "explicitDeny"),
        ("GetParametersByPath", "/mine", "allowed"),
    ],
)
def test_no_policy_of_the_users_gives_a_worker_the_key(action, name, decision):
    everything = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
    arn = f"arn:aws:ssm:us-west-2:1:parameter{name}"
    assert decide([everything, worker_policy("aws")], f"ssm:{action}", arn, {}) == decision
