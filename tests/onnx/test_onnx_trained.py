"""Trained models from Hugging Face, against ONNX Runtime."""

import classify
import classify_onnx
import numpy as np
import pytest
import skimage
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from onnxruntime.quantization import QuantType
from support.graph_harness import rows
from support.onnx_models import quantized, reference, runtimes

from faltung.onnx import InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters'


def download(repository, file="model.safetensors"):
    try:
        return hf_hub_download(repository, file)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def export(torch, model, x, path, name, axes):
    """The tracing exporter is quick, and takes GELU and the shapes apart."""
    settings = {"input_names": [name], "dynamic_axes": {name: axes}, "dynamo": False}
    torch.onnx.export(model.eval(), (torch.from_numpy(x),), path, **settings)


def matching(path, *feeds):
    session, host = InferenceSession(path), reference(str(path))
    for feed in feeds:
        ours, expected = session.run(None, feed)[0], host.run(None, feed)[0]
        assert ours.shape == expected.shape
        assert np.linalg.norm(ours - expected) <= 1e-4 * np.linalg.norm(expected)
    return session


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch = pytest.importorskip("torch")
    from transformers import ResNetForImageClassification

    download(classify.MODEL)
    path = tmp_path_factory.mktemp("models") / "resnet50.onnx"
    model = ResNetForImageClassification.from_pretrained(classify.MODEL)
    export(torch, model, np.zeros((1, 3, 224, 224), np.float32), path, "images", {0: "batch"})
    return path


def photographs(*names):
    images = [classify.preprocess(getattr(skimage.data, name)()) for name in names]
    return {"images": np.concatenate(images)}


def test_resnet_is_wholly_native(resnet, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["classify_onnx.py", "--model", str(resnet)])
    classify_onnx.main()
    assert "cat" in capsys.readouterr().out.splitlines()[-5]
    assert runtimes(matching(resnet, photographs("chelsea", "coffee"))) == ["faltung"]


def test_quantized_resnet_gives_the_same_top_classes(resnet, tmp_path):
    feed = photographs("chelsea", "coffee", "rocket")
    settings = {"per_channel": True, "activation_type": QuantType.QUInt8}
    path = quantized(resnet, tmp_path / "int8.onnx", feed, **settings)
    session = InferenceSession(path)
    ours, expected = (each.run(None, feed)[0] for each in (session, reference(path, widened=True)))
    assert ours.argmax(1).tolist() == expected.argmax(1).tolist()
    assert len(set(ours.argmax(1))) == 3
    (graph,) = session.report().graphs
    convolutions = [row for row in rows(graph, ("fused", "dtype")) if "Conv" in row[0]]
    assert [dtype for _, dtype in convolutions] == ["uint8"] * 53


def test_piper_has_its_flow_and_decoder_in_one_region():
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    random, no_noise = np.random.default_rng(0), np.array([0, 1, 0], np.float32)
    feeds = [
        {
            "input": random.integers(1, 100, (1, n)),
            "input_lengths": np.array([n]),
            "scales": no_noise,
        }
        for n in (30, 41)
    ]
    host, region = matching(path, *feeds).report().parts
    assert (host.runtime, region.runtime) == ("onnxruntime", "faltung")
    assert region.operators["ConvTranspose"] == 3


def test_whisper_is_native(torch, tmp_path):
    from transformers import WhisperModel

    download("openai/whisper-tiny")
    encoder, path = WhisperModel.from_pretrained("openai/whisper-tiny").encoder, tmp_path / "e.onnx"
    x = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
    export(torch, encoder, x, path, "x", {})
    assert runtimes(matching(path, {"x": x})) == ["faltung"]
