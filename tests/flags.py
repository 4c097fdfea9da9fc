from itertools import accumulate

from captioner.runs.starts.__init__ import start_of


def overridden(usual, own):
    """The `usual` words of a command less the flags that are in `own`, and then those: none may come twice."""
    flag_of_word = accumulate(map(str, usual), lambda flag, word: word if word.startswith("--") else flag)
    return [*(word for word, flag in zip(usual, flag_of_word, strict=True) if flag not in own), *own]


def resolved(data=None, **keywords):
    """The settings of a run that would begin with these keywords."""
    from datasets import DatasetDict

    from captioner.runs.choice import choose_start
    from captioner.runs.resolving import default_samples, resolve_settings
    from captioner.runs.settings import merged
    from captioner.runs.user_settings import UserSettings

    given, data = UserSettings.of(keywords), data or DatasetDict()
    return resolve_settings(given, merged(choose_start(given, data), default_samples(given)), data)


def bundled_start():
    settings = resolved(init="bundled")
    return start_of(settings).load("bundled", settings)
