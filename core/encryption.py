"""Encryption at rest for secrets in PostgreSQL, so that a database dump does not expose them."""

import hashlib
from collections.abc import Iterable

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from wakeline.core.errors import UnavailableError

_TO_URL_SAFE_BASE64 = str.maketrans("+/", "-_")  # Fernet rejects the standard base64 from openssl


class DecryptionError(UnavailableError):
    def __init__(self) -> None:
        super().__init__(
            "WAKELINE_SECRET_KEY cannot decrypt the secrets in this database. "
            "Add the key that they were stored with; several keys are separated by commas."
        )


class SecretCipher:
    """Encrypts with the first of `keys`, and decrypts with any of them."""

    def __init__(self, keys: Iterable[str]) -> None:
        encoded_keys = [key.strip().translate(_TO_URL_SAFE_BASE64).encode() for key in keys]
        self.has_failed = False  # to decrypt something, since this process started
        fernets = [Fernet(key) for key in encoded_keys]
        # Workers publish these, to learn whether another has a key that they lack.
        self.fingerprints = [hashlib.sha256(key).hexdigest()[:16] for key in encoded_keys]
        self._fernet, self._primary = MultiFernet(fernets), fernets[0]

    def encrypt(self, plaintext: bytes) -> bytes:
        return self._fernet.encrypt(plaintext)

    def decrypt(self, ciphertext: bytes) -> bytes:
        try:
            return self._fernet.decrypt(ciphertext)
        except InvalidToken:
            self.has_failed = True
            raise DecryptionError from None

    def is_current(self, ciphertext: bytes) -> bool:
        """Return whether `ciphertext` was encrypted with the primary key."""
        try:
            self._primary.decrypt(ciphertext)
        except InvalidToken:
            return False
        return True
