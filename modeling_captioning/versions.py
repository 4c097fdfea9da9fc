"""Names the transformers that this code needs, before another import fails in a way that does not.

Each file that a model folder's config names imports this one first.
"""

import transformers

OLDEST_TRANSFORMERS = (5, 10)

if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
    _needed = ".".join(map(str, OLDEST_TRANSFORMERS))
    raise ImportError(
        f"This model needs transformers {_needed} or later, and {transformers.__version__} is installed. "
        f'Run: pip install -U "transformers>={_needed}"'
    )
