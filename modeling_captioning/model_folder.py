"""Makes a model save, load and upload as one complete folder: weights, processor, code and card."""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel

from .backbones import quiet_loading
from .confidence import Calibration
from .configuration_captioning import FORMAT_VERSION
from .decoding_cider import NgramFrequencies
from .decoding_options import set_decoding
from .devices import wants_hub_kernels
from .hub_download import optional_file
from .hub_stale_files import CARD_NAME, RECORD_NAME
from .hub_upload import upload_saved
from .likely_words import LikelyWords
from .pipeline_captioning import TASK, CaptioningPipeline
from .portable_code import code_reference, our_base, save_code
from .processing_captioning import CaptioningProcessor

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = ("processor_config.json", "tokenizer.json", "tokenizer_config.json")
NGRAMS_NAME = "ngram_frequencies.safetensors"
BRIDGE_NAME = "text_bridge.safetensors"
TAGS_NAME = "tag_dictionary.safetensors"
CALIBRATION_NAME = "calibration.safetensors"
WORDS_NAME = "likely_words.safetensors"
SEEN_NAME = "seen_inputs.safetensors"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PUSH_OPTIONS = ("private", "commit_message", "token", "revision", "create_pr")


class ExtraFiles:
    """What this package keeps beside the weights of a model of any kind."""

    def __init__(self, files: dict[str, bytes] | None = None, name_or_path: str = "") -> None:
        self._extra_files, self.name_or_path = files or {}, name_or_path

    def attach_ngram_frequencies(self, frequencies: NgramFrequencies | None) -> None:
        self._extra_files.pop(NGRAMS_NAME, None)
        if frequencies is not None:
            self._extra_files[NGRAMS_NAME] = frequencies.to_bytes()

    def ngram_frequencies(self) -> NgramFrequencies | None:
        """Those of the training captions, once the model has been trained."""
        content = self._extra_files.get(NGRAMS_NAME)
        return None if content is None else NgramFrequencies.from_bytes(content)

    def attach_calibration(self, calibration: Calibration | None) -> None:
        self._extra_files.pop(CALIBRATION_NAME, None)
        if calibration is not None:
            self._extra_files[CALIBRATION_NAME] = calibration.to_bytes()

    def calibration(self) -> Calibration | None:
        """What confidence needs, once the model has been trained with validation."""
        content = self._extra_files.get(CALIBRATION_NAME)
        return None if content is None else Calibration.from_bytes(content)

    def attach_text_bridge(self, content: bytes) -> None:
        self._extra_files[BRIDGE_NAME] = content

    def text_bridge(self) -> bytes | None:
        """What lets the model learn from sentences alone, and take on new words. Only training reads it."""
        return self._extra_files.get(BRIDGE_NAME)

    def attach_seen_inputs(self, content: bytes) -> None:
        self._extra_files[SEEN_NAME] = content

    def seen_inputs(self) -> bytes | None:
        """Fingerprints of the inputs that the model has met. Only training and scoring read them."""
        return self._extra_files.get(SEEN_NAME)

    def attach_description(self, files: dict[str, bytes]) -> None:
        """Takes a training record, and its card if it has one."""
        self._extra_files.pop(CARD_NAME, None)
        self._extra_files.update(files)

    def description(self) -> dict[str, bytes]:
        return {name: self._extra_files[name] for name in (CARD_NAME, RECORD_NAME) if name in self._extra_files}

    def write_extra_files(self, folder: Path) -> None:
        lasting = {name: content for name, content in self._extra_files.items() if name not in (CARD_NAME, RECORD_NAME)}
        for name in (CALIBRATION_NAME, WORDS_NAME):  # They would be those of other weights.
            (folder / name).unlink(missing_ok=True)
        for name, content in {**lasting, **self.description()}.items():
            (folder / name).write_bytes(content)


class FolderModel(PreTrainedModel, ExtraFiles):
    """Carries the files that belong with its weights, from where it was made or loaded to where it is saved."""

    generation_config: GenerationConfig
    likely_words: LikelyWords | None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._extra_files = {}
        self._described_weights: list[float] = []
        self.register_module("likely_words", None)

    def attach_likely_words(self, content: bytes | None) -> None:
        """Takes what `LikelyWords.to_bytes` gave."""
        self._extra_files.pop(WORDS_NAME, None)
        self.likely_words = LikelyWords.from_bytes(content).to(self.device) if content else None
        self.config.has_likely_words = bool(content)
        if content:
            self._extra_files[WORDS_NAME] = content
            self.config.format_version = FORMAT_VERSION

    def stored_likely_words(self) -> bytes | None:
        return self._extra_files.get(WORDS_NAME)

    def attach_processor(self, processor: CaptioningProcessor) -> None:
        with tempfile.TemporaryDirectory() as folder:
            processor.save_pretrained(folder)
            self._extra_files.update({name: Path(folder, name).read_bytes() for name in _PROCESSOR_FILES})
        self.config.vocabulary_digest = _vocabulary_digest(processor)

    def attached_processor(self) -> CaptioningProcessor:
        if any(name not in self._extra_files for name in _PROCESSOR_FILES):
            raise ValueError(
                f"{self.name_or_path or 'The model'} has no processor: {', '.join(_PROCESSOR_FILES)} must lie beside "
                "its weights. Copy the whole model folder, or pass a CaptioningProcessor."
            )
        with tempfile.TemporaryDirectory() as folder:
            for name in _PROCESSOR_FILES:
                Path(folder, name).write_bytes(self._extra_files[name])
            processor = CaptioningProcessor.from_pretrained(folder)
        self._refuse_other_vocabulary(processor, "Copy the whole model folder again.")
        return processor

    def _refuse_other_vocabulary(self, processor: CaptioningProcessor, remedy: str) -> None:
        if self.config.vocabulary_digest not in (None, _vocabulary_digest(processor)):
            raise ValueError(
                f"The tokenizer is not the one that {self.name_or_path or 'the model'} was trained with, so its "
                f"captions would be nonsense. {remedy}"
            )

    def fitting_processor(self, given: CaptioningProcessor | None) -> CaptioningProcessor:
        processor = given or self.attached_processor()
        if len(processor.tokenizer) != self.config.vocab_size:
            raise ValueError(
                f"The processor has {len(processor.tokenizer)} tokens and the model {self.config.vocab_size}. "
                "Leave it out to use the one that was saved with the model."
            )
        self._refuse_other_vocabulary(processor, "Leave the processor out to use the one that was saved with it.")
        return processor

    def attach_description(self, files: dict[str, bytes]) -> None:
        super().attach_description(files)
        self._described_weights = self._weight_sums()

    def description(self) -> dict[str, bytes]:
        """It holds only until the weights change."""
        files = super().description()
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
        model.read_extra_files(source, **hub_options)
        model.freeze_as_configured()
        return (model, report) if output_loading_info else model

    def read_extra_files(self, source: str | Path, **hub_options: Any) -> None:
        names = (*_PROCESSOR_FILES, NGRAMS_NAME, BRIDGE_NAME, TAGS_NAME, CALIBRATION_NAME)
        self.attach_description(read_with_description(source, names, **hub_options))
        if self.config.has_likely_words:
            if not (path := optional_file(source, WORDS_NAME, **hub_options)):
                raise ValueError(f"{source} lacks {WORDS_NAME}, which its captions need. Copy the whole model folder.")
            self.attach_likely_words(path.read_bytes())

    def freeze_as_configured(self) -> None:
        self.encoder.requires_grad_(self.config.train_backbone)

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        if not is_main_process:
            return
        folder = Path(save_directory)
        save_code(type(self), folder)
        self.write_extra_files(folder)
        self._name_code_in_config()
        repo_id = kwargs.pop("repo_id", folder.name)
        hub_options = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        chosen = self.generation_config
        try:
            self._make_decoding_savable()
            super().save_pretrained(folder, **kwargs)
        finally:
            self.generation_config = chosen
        follow_umask(folder)
        if push_to_hub:
            self.push_to_hub(repo_id, **hub_options)

    def _make_decoding_savable(self) -> None:
        """No decoding setting may cost a trained model its weights."""
        try:
            set_decoding(self, {})
        except ValueError as error:
            logger.warning("The model is saved with greedy decoding, since its own cannot run: %s", error)
            steps = self.generation_config.max_new_tokens  # Without it, long captions would be cut.
            is_usable = isinstance(steps, int) and steps > 0
            self.generation_config = GenerationConfig(max_new_tokens=steps if is_usable else None)
            set_decoding(self, {})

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
                "AutoProcessor": code_reference(CaptioningProcessor),
            }
            pipeline = {"impl": code_reference(CaptioningPipeline), "pt": ["AutoModelForImageTextToText"]}
            self.config.custom_pipelines = {TASK: pipeline}
        for name in self.config.sub_configs:
            if (part := getattr(self.config, name)) is not None:
                part._name_or_path = ""

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str = "50GB", **options: Any) -> Any:
        """Uploads the whole model folder. Takes `private`, `revision`, `token`, `commit_message` and `create_pr`."""
        return upload_saved(partial(self.save_pretrained, max_shard_size=max_shard_size), repo_id, **options)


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


def _vocabulary_digest(processor: CaptioningProcessor) -> str:
    return hashlib.sha256(json.dumps(processor.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]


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
