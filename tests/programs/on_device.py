"""Runs commands, given as JSON, on the accelerator. Prints each one's status, output and use of it.

With SIM_LIKE set, that is the simulated one. WORD_TOWER stands in for the tower of likely words.
"""

import contextlib
import io
import json
import os
import sys

import torch

if is_simulated := "SIM_LIKE" in os.environ:
    import simulated_device

from caption_cli.main import main
from modeling_captioning import bundled


def work_done():
    if is_simulated:
        return sum(simulated_device.calls[name] for name in ("mm", "addmm"))
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


bundled.backbone_name = lambda: os.environ["WORD_TOWER"]
loaders, results = [], []
real_iter = torch.utils.data.DataLoader.__iter__
torch.utils.data.DataLoader.__iter__ = lambda self: loaders.append(self.num_workers) or real_iter(self)
for words in json.loads(sys.argv[1]):
    before = work_done()
    loaders.clear()
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(words)
    use = {"work": work_done() - before, "workers": max(loaders, default=0)}
    results.append({"status": status, "out": out.getvalue(), "err": err.getvalue(), **use})
print(json.dumps(results))
