"""What a run can start from. Each kind of model has a file here, and nothing else in a run asks for its kind."""

from captioner.runs.settings import BUNDLED, STOCK, VLM, Layer, Settings
from captioner.runs.starts.base import Start
from captioner.runs.starts.bundled import BundledStart
from captioner.runs.starts.mlaic import MlaicStart
from captioner.runs.starts.smolvlm import SmolVlmStart
from captioner.runs.starts.stock import StockStart
from modeling_captioning.loading import is_stock, read_config

_STARTS: dict[str | None, type[Start]] = {"mlaic": MlaicStart, VLM: SmolVlmStart, STOCK: StockStart}


def start_for(model: str | None, init: str | None = None) -> Start:
    """`model` is the architecture, of the model `init` if there is one."""
    start_class = BundledStart if init == BUNDLED else _STARTS.get(model, Start)
    return start_class(model or Settings.model, init)


def named_start(asked: Layer) -> Start:
    """The start that a user's settings name. If they name none, it is a new LSTM, which asks nothing of the data."""
    if not (init := asked.get("init")):
        return start_for(asked.get("model"))
    if init != BUNDLED and is_stock(init):
        return start_for(STOCK, init)
    return start_for(BundledStart.architecture if init == BUNDLED else read_config(init)[0], init)


def start_of(settings: Settings) -> Start:
    return start_for(settings.model, settings.init)
