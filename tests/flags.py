from itertools import accumulate


def overridden(usual, own):
    """The `usual` words of a command less the flags that are in `own`, and then those: none may come twice."""
    flag_of_word = accumulate(map(str, usual), lambda flag, word: word if word.startswith("--") else flag)
    return [*(word for word, flag in zip(usual, flag_of_word, strict=True) if flag not in own), *own]
