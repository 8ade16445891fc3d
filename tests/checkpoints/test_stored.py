"""What users stored with earlier releases, against the outputs it gave then. See maint/make_stored.py."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tl_blockscaled as bs
from maint.make_stored import FORMATS, MODELS, mlp, output_of

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left")

STORED = Path(__file__).parent / "stored" / "edf5b1a"
OUTPUTS = load_file(STORED / "outputs.safetensors")


def assert_gives(model, name):
    torch.testing.assert_close(output_of(model), OUTPUTS[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [*MODELS, "llama_int4", "llama_nvfp4", "llama_fp8"])
def test_a_checkpoint(name):
    assert_gives(bs.load_model(STORED / name), name)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_from_when_other_layers_were_chosen(name, assign):
    state, model = torch.load(STORED / f"{name}.state.pt"), bs.quantize_model(MODELS[name]())
    assert set(model.state_dict()) != set(state)
    model.load_state_dict(state, assign=assign)
    assert_gives(model, name)
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*FORMATS, "calibrated"])
def test_layers_as_a_state_dict_and_as_a_pickle(name):
    options = {"activations": "nvfp4"} if name == "calibrated" else {"weights": name}
    state, model = torch.load(STORED / "mlp.state.pt")[name], bs.quantize_model(mlp(), **options)
    model.load_state_dict(state)
    assert_gives(model, f"mlp_{name}")
    pickled = torch.load(STORED / "mlp.pickle.pt", weights_only=False)[name]
    assert_gives(pickled, f"mlp_{name}")
    torch.testing.assert_close(dict(pickled.state_dict()), dict(state), rtol=0, atol=0)


def test_tensors_in_a_file_and_in_a_pickle():
    pickled = torch.load(STORED / "tensors.pickle.pt", weights_only=False)
    for tensors in (bs.load(STORED / "tensors.safetensors"), pickled):
        assert set(tensors) == {"w.weight", "experts"}
        assert all(torch.equal(bs.dequantize(value), OUTPUTS[name]) for name, value in tensors.items())
