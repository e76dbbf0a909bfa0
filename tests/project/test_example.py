"""The ResNet-50 example, with its trained weights, against PyTorch."""

import classify
import numpy as np
import pytest
import skimage
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from torch.nn import functional


@pytest.fixture(scope="module")
def trained():
    try:
        return classify.download()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{classify.MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def network(trained):
    weights, _ = trained
    return classify.ResNet50(weights)


def pytorch_logits(weights, x):
    """The network as it was trained: nothing folded and nothing fused."""
    state = {name: torch.from_numpy(value) for name, value in weights.items()}

    def conv_and_norm(x, name, **geometry):
        y = functional.conv2d(x, state[f"{name}.convolution.weight"], **geometry)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(state[f"{name}.normalization.{p}"] for p in parts))

    x = torch.from_numpy(x).contiguous()
    x = conv_and_norm(x, "resnet.embedder.embedder", stride=2, padding=3).relu()
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    for stage, strides in enumerate([[1] * 3, [2] + [1] * 3, [2] + [1] * 5, [2] + [1] * 2]):
        for block, stride in enumerate(strides):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            y = conv_and_norm(x, f"{name}.layer.0").relu()
            y = conv_and_norm(y, f"{name}.layer.1", stride=stride, padding=1).relu()
            y = conv_and_norm(y, f"{name}.layer.2")
            if block == 0:
                x = conv_and_norm(x, f"{name}.shortcut", stride=stride)
            x = (x + y).relu()
    features = x.mean(dim=(2, 3))
    return functional.linear(features, state["classifier.1.weight"], state["classifier.1.bias"])


@pytest.mark.parametrize(("photograph", "label"), [("chelsea", "cat"), ("coffee", "espresso")])
def test_logits_match_pytorch(trained, network, photograph, label):
    weights, labels = trained
    x = classify.preprocess(getattr(skimage.data, photograph)())

    logits = network(x)

    np.testing.assert_allclose(logits, pytorch_logits(weights, x).numpy(), rtol=0, atol=1e-4)
    assert label in labels[logits.argmax()]


def test_activations_stay_channels_last(network):
    x = classify.max_pool(network.stem(classify.preprocess(skimage.data.camera())))
    for block in network.blocks:
        assert np.moveaxis(x, 1, -1).flags.c_contiguous
        x = block(x)


@pytest.mark.usefixtures("trained")
def test_script_names_the_cat(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["classify.py"])
    classify.main()
    _, ranking = capsys.readouterr().out.split("\n\n")
    assert "cat" in ranking.splitlines()[0]
