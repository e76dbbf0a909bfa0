"""Real applications, used as their own manuals show. Nothing here knows of faltung.

Each function sets one up, and returns a call that gives its answers. `compare.py` runs this file.
"""

import gc
import pickle
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = ["Convolutions all the way down", "Invoice 2718, due 14 March", "the quick brown fox"]
SENTENCE = "The rain in Spain stays mainly in the plain."


def shipped(package, pattern):
    return sorted(map(str, Path(find_spec(package).origin).parent.glob(pattern)))


def photographs():
    return shipped("ultralytics", "assets/*.jpg")


def printed(lines, size):
    page = Image.new("RGB", size, "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((12, 10 + 70 * number), line, "black", ImageFont.load_default(36))
    return page


def rapidocr():
    from rapidocr import RapidOCR

    # Named, so that it downloads nothing.
    paths = {
        part: shipped("rapidocr", f"models/*{part.lower()}*") for part in ("Det", "Cls", "Rec")
    }
    engine = RapidOCR(params={f"{part}.model_path": path for part, (path,) in paths.items()})
    page = np.asarray(printed(LINES, (640, 240)))

    def read():
        result = engine(page)
        return result.txts, result.boxes, result.scores

    return read


def yolo_file(dynamic):
    """YOLO11n with seeded weights. Its norms see the photographs, or all answers would tie."""
    import torch
    from ultralytics import YOLO

    if not (path := Path(f"yolo11n-{'dynamic' if dynamic else 'fixed'}.onnx")).exists():
        torch.manual_seed(0)
        yolo = YOLO("yolo11n.yaml")
        images = np.stack([Image.open(each).resize((640, 640)) for each in photographs()])
        for module in yolo.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            yolo.model.train()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        Path(yolo.export(format="onnx", dynamic=dynamic)).rename(path)
    return str(path)


def ultralytics():
    from ultralytics import YOLO

    models = [YOLO(yolo_file(dynamic), task="detect") for dynamic in (False, True)]
    images = [np.asarray(Image.open(each)) for each in photographs()]
    threshold = 4e-4  # which a few hundred of its untrained boxes pass

    def detect():
        found = (
            model(x, conf=threshold, max_det=5, device="cpu")[0] for model in models for x in images
        )
        return [(each.boxes.cls.int().tolist(), each.boxes.xyxy.numpy()) for each in found]

    return detect


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")]
    voice, noiseless = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(SENTENCE, noiseless)]


def magika():
    from magika import Magika

    engine = Magika()
    files = [*photographs(), *shipped("ultralytics", "cfg/default.yaml"), np.__file__]
    return lambda: [(str(r.output.label), r.score) for r in engine.identify_paths(files)]


def ddddocr():
    from ddddocr import DdddOcr

    readers = [DdddOcr(beta=beta, show_ad=False) for beta in (False, True)]
    finder, captcha = DdddOcr(det=True, show_ad=False), printed(["w7k3ny"], (160, 64))
    captcha.save("captcha.png")
    content = Path("captcha.png").read_bytes()
    return lambda: ([r.classification(content) for r in readers], finder.detection(content))


def nudenet():
    from nudenet import NudeDetector

    detector = NudeDetector()
    Image.open(photographs()[0]).crop((0, 360, 405, 720)).save("faces.png")

    def detect():
        found = detector.detect("faces.png")
        return [(each["class"], each["score"], np.float32(each["box"])) for each in found]

    return detect


def silero_vad():
    import torch
    from silero_vad import load_silero_vad

    model, seconds = load_silero_vad(onnx=True), torch.arange(32000) / 16000
    sound = torch.sin(900 * seconds * (1 + seconds)) * torch.sin(20 * seconds) ** 3
    return lambda: [model.audio_forward(sound, rate).numpy() for rate in (16000, 8000)]


PROGRAMS = {
    each.__name__: each
    for each in (rapidocr, ultralytics, piper, magika, ddddocr, nudenet, silero_vad)
}


def reports():
    """By file, the share of its convolutions that each session reports, or 0 without a report."""
    from onnxruntime import InferenceSession

    sessions = (each for each in gc.get_objects() if issubclass(type(each), InferenceSession))
    return {
        Path(each._model_path).name: hasattr(each, "report") and each.report().convolution_share
        for each in sessions
        if each._model_path
    }


def main(name, result):
    call, times = PROGRAMS[name](), []
    answers = call()
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    Path(result).write_bytes(pickle.dumps((answers, statistics.median(times), reports())))


if __name__ == "__main__":
    main(*sys.argv[1:])
