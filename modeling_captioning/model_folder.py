"""A model as one complete folder: its weights, its code, and the files that belong with those weights."""

import importlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import logging as transformers_logging

logger = logging.getLogger(__name__)

CARD_NAME, RECORD_NAME = "README.md", "training_record.json"
TASK = "image-captioning"
PROCESSOR_FILES = ("processor_config.json", "tokenizer.json", "tokenizer_config.json")
NGRAMS_NAME = "ngram_frequencies.safetensors"
BRIDGE_NAME = "text_bridge.safetensors"
TAGS_NAME = "tag_dictionary.safetensors"
CALIBRATION_NAME = "calibration.safetensors"
WORDS_NAME = "likely_words.safetensors"
SEEN_NAME = "seen_inputs.safetensors"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PUSH_OPTIONS = ("private", "commit_message", "token", "revision", "create_pr")

# The models that this package starts from by itself. A change upstream must not alter a start.
PINNED_REVISIONS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
}
_COMMIT = re.compile(r"[0-9a-f]{40}")


class FolderModel(PreTrainedModel):
    """Carries the files that belong with its weights, from where it was made or loaded to where it is saved.

    Attributes:
        files: Their contents, by name: the processor's, the card and the record, and those that end in `_NAME` above.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.files: dict[str, bytes] = {}
        self._described_weights: list[float] = []

    def attach(self, name: str, content: bytes | None) -> None:
        """None takes the file away."""
        self.files.pop(name, None)
        if content is not None:
            self.files[name] = content

    def attach_description(self, files: dict[str, bytes]) -> None:
        """Takes a training record, and its card if it has one."""
        self.attach(CARD_NAME, None)
        self.files.update(files)
        self._described_weights = self._weight_sums()

    def description(self) -> dict[str, bytes]:
        """The card and the record. They hold only until the weights change."""
        files = {name: self.files[name] for name in (CARD_NAME, RECORD_NAME) if name in self.files}
        return files if files and self._described_weights == self._weight_sums() else {}

    def _weight_sums(self) -> list[float]:
        # Whole numbers add up exactly, on any device; bfloat16 lets the card outlive most changes of precision.
        weights = (weight.detach() for name, weight in self.named_parameters() if self._is_of_decoder(name))
        return [float((weight.bfloat16().float() * 4096).long().sum()) for weight in weights if not weight.is_meta]

    def _is_of_decoder(self, name: str) -> bool:
        """Whether every training changes the weight of this name."""
        return not name.startswith("encoder.")

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        """As in transformers, except that weights which are missing or do not fit are an error, not a warning."""
        source = pretrained_model_name_or_path
        hub_options = {name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name) is not None}
        kwargs.update(output_loading_info=True, ignore_mismatched_sizes=True, use_safetensors=True)
        kwargs.setdefault("use_kernels", wants_hub_kernels())
        try:
            with quiet_loading():
                model, report = super().from_pretrained(source, *args, **kwargs)
        except SafetensorError as error:
            raise ValueError(f"The weights in {source} are damaged ({error}). Copy the folder again.") from error
        _refuse_faulty_weights(source, report)
        model.read_files(source, **hub_options)
        model.freeze_as_configured()
        return (model, report) if output_loading_info else model

    def read_files(self, source: str | Path, **hub_options: Any) -> None:
        names = (*PROCESSOR_FILES, NGRAMS_NAME, BRIDGE_NAME, TAGS_NAME, CALIBRATION_NAME)
        self.attach_description(read_with_description(source, names, **hub_options))

    def freeze_as_configured(self) -> None:
        self.encoder.requires_grad_(self.config.train_backbone)

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Writes the whole model folder."""
        if not is_main_process:
            return
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        repo_id = kwargs.pop("repo_id", folder.name)
        hub_options = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        self.write_files(folder)
        self.write_model(folder, **kwargs)
        follow_umask(folder)
        if push_to_hub:
            self.push_to_hub(repo_id, **hub_options)

    def write_files(self, folder: Path) -> None:
        for name in (CALIBRATION_NAME, WORDS_NAME):  # They would be those of other weights.
            (folder / name).unlink(missing_ok=True)
        lasting = {name: content for name, content in self.files.items() if name not in (CARD_NAME, RECORD_NAME)}
        for name, content in (lasting | self.description()).items():
            (folder / name).write_bytes(content)

    def write_model(self, folder: Path, **kwargs: Any) -> None:
        """The weights, the configs and the code."""
        save_code(type(self), folder)
        self._name_code_in_config()
        super().save_pretrained(folder, **kwargs)

    def _name_code_in_config(self) -> None:
        # An architecture of the user's is not among the saved code. It loads where it is registered.
        config_class: type = type(self.config)
        if our_base(config_class) is not config_class:
            for name in ("auto_map", "custom_pipelines"):
                self.config.__dict__.pop(name, None)
        else:
            model = code_reference(our_base(type(self)))
            self.config.auto_map = {
                "AutoConfig": code_reference(config_class),
                "AutoModel": model,
                "AutoModelForImageTextToText": model,
                "AutoProcessor": "processing_captioning.CaptioningProcessor",
            }
            pipeline = {"impl": "pipeline_captioning.CaptioningPipeline", "pt": ["AutoModelForImageTextToText"]}
            self.config.custom_pipelines = {TASK: pipeline}
        for name in self.config.sub_configs:
            if (part := getattr(self.config, name)) is not None:
                part._name_or_path = ""

    def require_pushable(self) -> None:
        """Refuses a model that nobody could load from the Hub."""

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str = "50GB", **options: Any) -> Any:
        """Uploads the whole model folder. Takes `private`, `revision`, `token`, `commit_message` and `create_pr`."""
        self.require_pushable()
        save = partial(self.save_pretrained, max_shard_size=max_shard_size)
        return installed("hub_upload").upload_saved(save, repo_id, **options)


def installed(module: str) -> Any:
    """A module of the package that no model folder carries, since it builds or uploads models."""
    try:
        return importlib.import_module(f"modeling_captioning.{module}")
    except ModuleNotFoundError as error:
        raise ImportError("The code in a model's folder only captions. For this, install captioner.") from error


def read_with_description(source: str | Path, names: Sequence[str] = (), **hub_options: Any) -> dict[str, bytes]:
    """Of these files, the card, the record and the list of seen inputs: those that a model has."""
    paths = {name: optional_file(source, name, **hub_options) for name in (*names, CARD_NAME, RECORD_NAME)}
    files = {name: path.read_bytes() for name, path in paths.items() if path}
    try:
        seen = optional_file(source, SEEN_NAME, **hub_options)
    except ConnectionError:
        # A record of version 1 comes with no list, and the cache may not know so.
        if RECORD_NAME in files and json.loads(files[RECORD_NAME]).get("format_version") != 1:
            raise
        seen = None
    return files | ({SEEN_NAME: seen.read_bytes()} if seen else {})


def follow_umask(folder: Path) -> None:
    """safetensors makes its files for their owner alone. They get the mode of the config that was written with them."""
    for weights in folder.glob("*model*.safetensors"):
        shutil.copymode(folder / "generation_config.json", weights)


def _refuse_faulty_weights(source: Any, report: dict[str, Any]) -> None:
    faults = {
        "missing": report["missing_keys"],
        "of the wrong shape": [entry[0] for entry in report["mismatched_keys"]],
        "left over": report["unexpected_keys"],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(
                f"The weights in {source} do not fit its config.json: {len(names)} are {fault}, such as "
                f"{min(names)}. Copy the folder again, and load it without changing its sizes."
            )


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hides the table of unused weights, such as a backbone's classifier; callers check the missing ones."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def wants_hub_kernels() -> bool:
    """By default transformers would download code for CUDA, and again at each switch between `train` and `eval`."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def save_code(cls: type, folder: str | Path) -> None:
    """Copies the module of one of our classes and all that it imports, so that it loads without the package."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    module = Path(__file__).with_name(f"{module_name(cls)}.py")
    for file in {module, *map(Path, get_relative_import_files(module))}:
        shutil.copyfile(file, Path(folder) / file.name)


def code_reference(cls: type) -> str:
    """How a model folder names a class."""
    return f"{module_name(cls)}.{cls.__name__}"


def module_name(cls: type) -> str:
    return our_base(cls).__module__.rpartition(".")[2]


def our_base(cls: type) -> type:
    """A user's subclass is not among the saved code, so the class of ours that it extends stands in for it."""
    return next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))


@contextmanager
def stored_tensors(content: bytes, name: str, newest: int, version_key: str = "version") -> Iterator[dict[str, Tensor]]:
    """Reads one of the small files beside the weights. A tensor that the block finds missing counts as damage."""
    try:
        stored = safetensors.torch.load(content)
        if stored[version_key].flatten()[0] > newest:
            raise ValueError(f"The model's {name} is from a newer version of captioner. Upgrade it.")
        yield stored
    except (safetensors.SafetensorError, LookupError) as error:
        raise ValueError(f"The model's {name} is damaged ({error}). Copy the folder again.") from error


def pinned(source: str | Path, **hub_options: Any) -> dict[str, Any]:
    """The options with which to load `source`. Its `revision` is the one given, or else the pinned one, or None."""
    pin = None if Path(source).exists() else PINNED_REVISIONS.get(str(source))
    return hub_options | {"revision": hub_options.get("revision") or pin}


def optional_file(source: str | Path, name: str, subfolder: str | None = None, **hub_options: Any) -> Path | None:
    """A file of a folder or Hub repository, or None if it is known to have none.

    That the Hub is out of reach never passes for the file's absence.
    Raises FileNotFoundError if there is no such source, and ConnectionError if neither the Hub nor the cache can tell.
    """
    name = f"{subfolder}/{name}" if subfolder else name
    if Path(source).exists():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        validate_repo_id(repo_id := str(source))
    except HFValidationError:
        raise FileNotFoundError(f"{source} is neither a folder nor a Hub id.") from None
    revision, cache = pinned(source, **hub_options)["revision"], hub_options.get("cache_dir") or constants.HF_HUB_CACHE
    is_known, cached = _look_in_cache(repo_id, name, revision, cache)
    is_known = is_known and not hub_options.get("force_download")
    if is_known and _COMMIT.fullmatch(revision or ""):  # A commit never changes.
        return cached
    try:
        return _fetch(repo_id, name, revision, cache, hub_options)
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        if is_known:
            return cached
        raise _explained(error, repo_id, name, revision) from error


def _fetch(repo_id: str, name: str, revision: str | None, cache: str | Path, options: dict[str, Any]) -> Path | None:
    if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
        raise ConnectionError("offline mode is on")
    # Asked for the file itself, the client retries a dead connection at length, and takes a mirror's 404 for one.
    found = model_info(repo_id, revision=revision, token=options.get("token"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if name in (file.rfilename for file in found.siblings or ()):
        passed_on = {key: options[key] for key in ("token", "force_download") if key in options}
        return Path(hf_hub_download(repo_id, name, revision=revision, cache_dir=cache, **passed_on))
    if _COMMIT.fullmatch(found.sha or ""):
        # Noted where the client notes it, for when there is no connection.
        note = Path(cache, f"models--{repo_id.replace('/', '--')}", ".no_exist", str(found.sha), name)
        with suppress(OSError):  # A shared cache may be read-only.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return None


def _look_in_cache(repo_id: str, name: str, revision: str | None, cache: str | Path) -> tuple[bool, Path | None]:
    """Whether the cache knows if the file exists, and the file if it does."""
    found = try_to_load_from_cache(repo_id, name, cache_dir=cache, revision=revision)
    if found is not None:
        return True, Path(found) if isinstance(found, str) else None
    # `hf download` keeps the list of a repository's files. A saved model also runs on clients that have no such list.
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            listed = huggingface_hub.get_cached_repo_tree(repo_id, revision=revision, cache_dir=cache)
            return name not in (file.path for file in listed), None
    return False, None


def _explained(error: Exception, repo_id: str, name: str, revision: str | None) -> OSError:
    if isinstance(error, RevisionNotFoundError):
        return FileNotFoundError(f"{repo_id} has no revision {revision}.")
    if isinstance(error, RepositoryNotFoundError):
        return FileNotFoundError(
            f"{repo_id} is neither a folder nor a Hub repository that you can read. If it is private or gated, run "
            "`hf auth login`."
        )
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return ConnectionError(
        f"{repo_id} is not a folder, and its {name} is not in the cache and cannot be fetched ({reason:.200}). "
        "Run this once with a connection to the Hub."
    )
