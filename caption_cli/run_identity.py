"""What makes two runs the same run. It goes into the training record, so it holds no path and no token."""

import dataclasses
import json
from typing import Any

import xxhash
from datasets import DatasetDict

from caption_cli.settings import Settings
from dataset_scripts.features import weights_digest
from dataset_scripts.file_digests import file_digests
from modeling_captioning.backbones import portable_name
from trainers.adapter import Adapter

# Arguments that do not change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("hub_", "push_to_hub", "logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm"),
    *("save_", "dataloader_num_workers", "dataloader_p", "ddp_", "use_cpu", "local_rank", "accelerator_config"),
)


def settings_identity(settings: Settings) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    for stage in ("xe", "rl"):
        values[stage] = {name: value for name, value in values[stage].items() if not name.startswith(_INCIDENTAL)}
    for name in ("backbone", "init", "detector", "tag_file"):
        values[name] = values[name] and portable_name(values[name])
    return json.loads(json.dumps(values, default=str))


def data_identity(data: DatasetDict, start: Adapter) -> dict[str, str]:
    """Digests of what training reads. Withheld captions and the test split are no part of it."""
    digests = {"starting weights": weights_digest(start.starting_weights())}
    for split in ("train", "validation"):
        rows = data[split]
        columns = {name: rows[name][:] for name in ("captions", "objects", "tags") if name in rows.column_names}
        for name, values in {"media files": file_digests(rows["file"][:]), **columns}.items():
            digests[f"{split} {name}"] = xxhash.xxh3_64_hexdigest(json.dumps(values).encode())
    return digests
