"""A fingerprint is `WEIGHTS-REST`: a hash of what the model is, and one of all else that decides the output's bits."""

import hashlib


def make(weights: object, rest: object) -> str:
    return f"{_hash(weights)}-{_hash(rest)}"


def with_adapter(fingerprint: str, adapter_digest: str) -> str:
    weights, _, rest = fingerprint.partition("-")
    return f"{_hash((weights, adapter_digest))}-{rest}"


def weights(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]


def other_weights(given: str, own: str) -> bool:
    """False also if the given fingerprint does not tell."""
    return "-" in given and weights(given) != weights(own)


def _hash(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
