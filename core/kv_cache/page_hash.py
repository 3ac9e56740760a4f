"""The prefix cache's page hash chain, on which routers and replicas agree."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence


def root_hash(salt: bytes) -> bytes:
    """The hash that a first page is chained to. Its tag keeps a cache salt from imitating a page."""
    return hashlib.sha256(b"salt" + hashlib.sha256(salt).digest()).digest()


def hash_page(previous: bytes, tokens: bytes) -> bytes:
    """Chains a page to its prefix. The hash is cryptographic, so that no prompt can forge a cache hit."""
    return hashlib.sha256(b"page" + previous + tokens).digest()


def page_hashes(
    tokens: Sequence[int], page_size: int, salt: bytes, lookahead: int = 0, known: Sequence[bytes] = ()
) -> Iterator[bytes]:
    """Yields the hash of each full page after the first pages, whose hashes are `known`.

    A hash also covers the `lookahead` tokens after its page, and a page without them is left out.
    """
    page_hash = known[-1] if known else root_hash(salt)
    packed = array("i", tokens[len(known) * page_size :]).tobytes()
    page_bytes, extra = 4 * page_size, 4 * lookahead
    for end in range(page_bytes, len(packed) + 1 - extra, page_bytes):
        page_hash = hash_page(page_hash, packed[end - page_bytes : end + extra])
        yield page_hash


def cache_key(page_hash: bytes) -> int:
    """The 64 bits that routers keep. A collision there costs a worse choice of replica, never wrong output."""
    return int.from_bytes(page_hash[:8], "little")
