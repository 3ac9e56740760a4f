"""The names of cached prefixes, on which routers and replicas agree."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence


def root_hash(salt: bytes) -> bytes:
    """What a first page is chained to. Its prefix keeps a salt from imitating a page."""
    return hashlib.sha256(b"salt" + hashlib.sha256(salt).digest()).digest()


def hash_page(previous: bytes, tokens: bytes) -> bytes:
    """Chained, so that equal hashes mean equal prefixes. Cryptographic, so that no prompt can forge a hit."""
    return hashlib.sha256(b"page" + previous + tokens).digest()


def page_hashes(tokens: Sequence[int], page_size: int, salt: bytes, lookahead: int = 0) -> Iterator[bytes]:
    """One for each full page. Each also covers the `lookahead` tokens after its page, which must be there."""
    packed, page_bytes, extra = array("i", tokens).tobytes(), 4 * page_size, 4 * lookahead
    page_hash = root_hash(salt)
    for end in range(page_bytes, len(packed) + 1 - extra, page_bytes):
        page_hash = hash_page(page_hash, packed[end - page_bytes : end + extra])
        yield page_hash


def cache_key(page_hash: bytes) -> int:
    """The 64 bits that routers keep. A collision there costs a worse choice of replica, never a wrong answer."""
    return int.from_bytes(page_hash[:8], "little")
