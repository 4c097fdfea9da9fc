"""Sizes a ban on repeats from the training captions. After few of them, a model can say one phrase up to its limit."""

from collections.abc import Sequence

from trainers.adapters.base import Adapter

_USERS_OWN = range(1, 4)  # Neither the bundled model nor a run sets so tight a ban.
_TIGHTEST_BAN = 6  # A new name or number may repeat more than those that were trained on.


def ban_repeats(adapter: Adapter, captions: Sequence[str]) -> None:
    """The ban allows every one of the captions. A tighter one makes the model misspell what it has to repeat."""
    if adapter.decoding()["no_repeat_ngram_size"] not in _USERS_OWN:
        longest = max(map(longest_repeat, adapter.processor.token_ids(captions)))
        adapter.set_decoding({"no_repeat_ngram_size": max(_TIGHTEST_BAN, longest + 1)})


def longest_repeat(tokens: Sequence[int]) -> int:
    """The length of the longest run of tokens that occurs twice."""
    size = 1
    while len({tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)}) <= len(tokens) - size:
        size += 1
    return size - 1
