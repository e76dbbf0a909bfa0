"""Classify a photograph with the trained ResNet-50, as one ONNX model on faltung.

    pip install ".[onnx]" huggingface_hub safetensors scikit-image torch transformers onnxscript
    python examples/classify_onnx.py [PHOTOGRAPH]

The first run downloads microsoft/resnet-50 (100 MB) from Hugging Face and exports it to ONNX.
Later runs need neither PyTorch nor transformers.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import skimage
from classify import MODEL, preprocess
from huggingface_hub import hf_hub_download

import faltung.onnx


def export(path: Path) -> None:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained(MODEL).eval()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["images"],
        dynamic_shapes=[{0: "batch"}],
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, help="default: scikit-image's cat")
    parser.add_argument("--model", type=Path, default="resnet50.onnx", help="exported if absent")
    args = parser.parse_args()
    if args.photograph and not args.photograph.is_file():
        parser.error(f"{args.photograph} is not a file")
    if not args.model.exists():
        export(args.model)
    photograph = skimage.io.imread(args.photograph) if args.photograph else skimage.data.chelsea()

    session = faltung.onnx.InferenceSession(args.model)
    (logits,) = session.run(None, {"images": preprocess(photograph)})
    print(session.report(), end="\n\n")

    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    odds = np.exp(logits[0] - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():8.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
