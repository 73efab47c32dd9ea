"""Private keys in every format. Each is made as the tests run, and opens nothing."""

import base64
import textwrap

from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

RSA, ED = rsa.generate_private_key(65537, 2048), ed25519.Ed25519PrivateKey.generate()
OLD, PKCS8, OPENSSH = (
    s.PrivateFormat.TraditionalOpenSSL,
    s.PrivateFormat.PKCS8,
    s.PrivateFormat.OpenSSH,
)
PLAIN, LOCKED = s.NoEncryption(), s.BestAvailableEncryption(b"sesame")
NOISE = bytes(n * 167 % 256 for n in range(240))


def pem(key, form=PKCS8, lock=PLAIN):
    return key.private_bytes(s.Encoding.PEM, form, lock).decode()


def wrapped(data):
    return "\n".join(textwrap.wrap(base64.b64encode(data).decode(), 64))


KEY = pem(RSA)
PUTTY = f"PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\n{wrapped(NOISE[:36])}\n"
