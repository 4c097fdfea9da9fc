import pytest
import torch

from tests.paths import RELEASED
from trainers.text_bridge import TextBridge


def test_a_bridge_of_version_1_gives_the_features_that_it_gave():
    bridge = TextBridge.from_bytes((RELEASED / "v1-text_bridge.safetensors").read_bytes())
    assert bridge.expected([[[2, 3, 7], [3, 4]]])[0].tolist() == pytest.approx([-0.1206, 0.0494, 0.3996], abs=1e-4)
    assert bridge.noise[0].tolist() == pytest.approx([1.7275, -0.0066, -0.0641], abs=1e-4)
    wider = bridge.with_new_words(torch.ones(1, 3))
    assert wider.expected([[[8]]])[0].tolist() == pytest.approx([0.0180, 0.0627, 0.2945], abs=1e-4)
