"""What `accelerate` promises of a model."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import func, nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from faltung.api.call import Call
from faltung.torch import accelerate, report, restore

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
ANY_BATCH = {"image": {0: torch.export.Dim.DYNAMIC}}


class SamePadded(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias, 2)


class Standardised(nn.Conv2d):
    def forward(self, x):
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return self._conv_forward(x, centred, self.bias)


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.rand(4, 1, 3, 3) / 4)

    def forward(self, x):
        return torch.conv2d(input=x, weight=self.taps, padding=[1, 1], groups=4)


class Network(nn.Module):
    CONVOLUTIONS = ("stem", "body.0", "body.2", "body.3", "body.4", "up")

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.body = nn.Sequential(
            SamePadded(4, 4, 3),
            nn.ReLU(inplace=True),
            Standardised(4, 4, 3, padding="same"),
            Blur(),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
        )
        self.up = nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1)

    def forward(self, image, gain=None):
        skip = self.stem(image)
        y = self.up(self.body(skip), output_size=[8, 8]) + skip
        return y if gain is None else gain * y


@pytest.fixture
def plain():
    torch.manual_seed(0)
    return Network()


@pytest.fixture
def model(plain):
    return accelerate(copy.deepcopy(plain))


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def packings(monkeypatch):
    """An entry for each time that weights are packed to be kept."""
    packed, pack = [], Call.pack
    monkeypatch.setattr(Call, "pack", lambda *args: packed.append(None) or pack(*args))
    return packed


def gradients(model, x):
    return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))


def pytorch_convolves(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return any(event.name.startswith("aten::convolution") for event in profile.events())


def test_every_convolution_is_caught(plain, model, x):
    assert report(model).idle == ("stem", "body.0", "body.2", "body.4", "up")
    assert_close(model(x, gain=2), plain(x, gain=2))
    assert_close(gradients(model, x), gradients(plain, x))
    assert not pytorch_convolves(gradients, model, x)
    assert report(model).served == Network.CONVOLUTIONS


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_layer_on_its_own(kind, rank, freeze):
    torch.manual_seed(0)
    layer, x = getattr(nn, f"{kind}{rank}d")(4, 6, 3, 2, groups=2), torch.randn(4, *[5] * rank)
    want = layer(x)
    assert accelerate(layer, freeze=freeze) is layer
    assert_close(layer(x), want)
    assert report(layer).served == ("",)


def test_the_model_looks_the_same(plain, model):
    assert repr(model) == repr(plain)
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_restore_leaves_no_trace(plain, model, x):
    assert restore(accelerate(model, freeze=True)) is model
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in plain.modules()]
    assert pytorch_convolves(model, x)
    assert report(model).fallbacks["stem"] == "it is not accelerated"


def test_a_forward_set_on_the_instance_is_kept(plain, x):
    plain.forward = patched = partial(Network.forward, plain, gain=3)
    want = plain(x)
    assert_close(accelerate(plain)(x), want)
    assert restore(plain).forward is patched


def test_nothing_is_caught_after_an_interrupt(plain, model, x):
    def interrupt(*_):
        raise KeyboardInterrupt

    model.up.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert pytorch_convolves(plain, x)


def test_hooks_run(plain, model, x):
    seen = []
    for network in (plain, model):
        network.stem.register_forward_pre_hook(lambda _, args: args[0] + 1)
        network.stem.register_forward_hook(lambda _, args, y: y * 2)
        network.up.register_full_backward_hook(lambda _, dx, dy: seen.append(dx))
    assert_close(gradients(model, x), gradients(plain, x))
    assert_close(*seen)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_parametrizations_and_pruning(plain, x, first):
    model = copy.deepcopy(plain)
    if first:
        accelerate(model)
    for network in (plain, model):
        parametrizations.weight_norm(network.stem)
        prune.l1_unstructured(network.up, "weight", 0.5)
    if not first:
        accelerate(model)
    assert_close(gradients(model, x), gradients(plain, x))
    parametrize.remove_parametrizations(model.stem, "weight")
    assert_close(model(x), plain(x))
    assert not pytorch_convolves(model, x)


def test_lazy_layers(x):
    layer = accelerate(nn.LazyConv2d(4, 3), freeze=True)
    assert_close(layer(x), functional.conv2d(x, layer.weight, layer.bias))
    assert report(layer).served == ("",)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_accelerated_and_independent(plain, model, x, duplicate, freeze):
    accelerate(model, freeze=freeze)(x)
    twin = duplicate(model)
    model.stem.weight.data.zero_()
    assert_close(twin(x), plain(x))
    assert not pytorch_convolves(twin, x)


def replicated(layer):
    """As `nn.DataParallel` does for each device."""
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight.clone(), layer.bias.clone()
    return replica


def with_copied_attributes(layer):
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer))
    return twin


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("duplicate", [copy.copy, replicated, with_copied_attributes])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, SamePadded])
@torch.no_grad()
def test_shallow_copies_run_as_themselves(x, kind, duplicate, freeze):
    layer = accelerate(kind(3, 3, 3), freeze)
    before, twin = layer(x), duplicate(layer)
    twin._parameters = dict(twin._parameters)
    twin.weight, twin.padding = nn.Parameter(2 * layer.weight), (1, 1)
    assert_close(twin(x), kind.forward(twin, x))
    assert not pytorch_convolves(twin, x)
    assert_close(layer(x), before)
    assert pytorch_convolves(restore(twin), x)
    assert not pytorch_convolves(layer, x)


def tiling(x, weight, bias):
    return functional.conv2d(functional.pad(x, (1,) * 4, "circular"), weight, bias)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: setattr(layer, "_conv_forward", tiling),
        lambda layer, _: setattr(layer, "__class__", Standardised),
        lambda layer, _: setattr(layer, "forward", partial(Standardised.forward, layer)),
        lambda layer, _: setattr(layer, "padding_mode", "circular"),
        lambda _, patch: patch.setattr(nn.Conv2d, "forward", Standardised.forward),
        lambda _, patch: patch.setattr(nn.Conv2d, "_conv_forward", staticmethod(tiling)),
        lambda _, patch: patch.setattr(functional, "conv2d", lambda *a: -torch.conv2d(*a)),
    ],
)
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_later_patches_take_effect(plain, model, x, change, freeze, monkeypatch):
    before = accelerate(model, freeze).stem(x)
    for network in plain, model:
        change(network.stem, monkeypatch)
    assert_close(model.stem(x), plain.stem(x))
    assert not torch.allclose(model.stem(x), before)
    assert not pytorch_convolves(model.stem, x)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_model_that_the_first_release_saved(freeze, packings):
    path = Path(__file__).parents[1] / "data" / "accelerated-0.1.0.pt"
    model, x, y = torch.load(path, weights_only=False)[freeze]
    for each in model, model, saved_and_loaded(model):
        assert_close(each(x), y)
        assert report(each).served == ("0", "2", "3")
    assert len(packings) == 6 * freeze
    assert ["forward" in vars(module) for module in model] == [False, False, False, True]
    twin = copy.copy(model[0])
    twin._parameters = {"weight": -model[0].weight, "bias": None}
    assert_close(twin(x), functional.conv2d(x, twin.weight))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_has_ordinary_nodes(plain, model, x, dynamo, tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert (kinds.count("Conv"), kinds.count("ConvTranspose")) == (5, 1)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), plain(x))


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model, {"gain": None}),
        lambda model, x: torch.export.export(model, (x,), dynamic_shapes=ANY_BATCH).module(),
        lambda model, x: model.body.compile(backend="aot_eager", fullgraph=True) or model,
        lambda model, x: torch.jit.trace(model, x),
    ],
    ids=["compile", "strict export", "fx", "export", "compiled child", "trace"],
)
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_graphs_can_be_captured(plain, model, x, capture):
    assert_close(capture(model, x)(x), plain(x))


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 4, 2, 2)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.encoder(self.patches(x).flatten(2).mT)


@torch.no_grad()
def test_attention_keeps_its_fused_kernel(x):
    model = accelerate(Hybrid().eval())
    with torch.profiler.profile() as profile:
        model(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    assert report(model).served == ("patches",)


def test_per_sample_gradients(plain, model, x):
    def per_sample(network):
        def loss(parameters, sample):
            return func.functional_call(network, parameters, sample[None]).square().mean()

        return func.vmap(func.grad(loss), (None, 0))(dict(network.named_parameters()), x)

    assert_close(per_sample(model), per_sample(plain))
    assert not report(model).fallbacks


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(plain, model, x, reentrant):
    x.requires_grad_()
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, *torch.autograd.grad(plain(x).sum(), x))


def test_threads_share_a_model(plain, model, x):
    inputs = [x + shift for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(plain, inputs)))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data[2, 1, 1, 1].add_(5),
        lambda layer: layer.weight.detach().numpy().put(50, 5),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(4))),
    ],
    ids=["data", "numpy", "storage", "parameter"],
)
@torch.no_grad()
def test_weights_are_never_stale(plain, model, x, change):
    model.eval()(x)
    change(model.stem)
    change(plain.stem)
    assert_close(model(x), plain(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_the_report_names_what_went_to_pytorch(x, freeze):
    layer = partial(nn.Conv2d, 3, 4, 3)
    layers = nn.ModuleDict(
        {
            "real": layer(),
            "complex": layer(dtype=torch.complex64),
            "meta": layer(device="meta"),
            "unused": layer(),
        }
    )
    accelerate(layers, freeze=freeze)
    for name in ("real", "complex", "meta"):
        weight, bias = layers[name].parameters()
        assert_close(layers[name](x.to(weight)), functional.conv2d(x.to(weight), weight, bias))
    assert str(report(layers)).splitlines() == [
        "1 on faltung, 2 on PyTorch, 1 not called",
        "  complex: the dtype is torch.complex64",
        "  meta: the device is meta",
    ]


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:Complex modules")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda layer, x: torch.jit.trace(layer, x), "traced or scripted"),
        (lambda layer, x: nn.Sequential(torch.jit.script(accelerate(layer))), "traced or scripted"),
        (lambda layer, x: torch.compile(layer, backend="eager"), "it is compiled"),
        (lambda layer, x: nn.Sequential(nn.Linear(8, 8)), "it has no convolution"),
        (lambda layer, x: layer.to(torch.complex64), "the dtype is torch.complex64"),
    ],
)
def test_one_warning_says_that_nothing_is_taken(x, make, reason):
    model = make(nn.Conv2d(3, 4, 3), x)
    x = x.to(next(model.parameters()).dtype)
    with pytest.warns(RuntimeWarning, match=f"leaves this model to PyTorch: .*{reason}") as caught:
        assert_close(accelerate(model)(x), model(x))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_model_without_convolution_layers_may_still_be_taken():
    blur = accelerate(Blur())
    blur(torch.ones(1, 4, 5, 5))
    assert report(blur).served == ("",)


def test_flops_are_counted_as_pytorchs(plain, model, x):
    counts = []
    for network in plain, model:
        with FlopCounterMode(display=False) as counter:
            y = network(x.requires_grad_())
            counts.append(counter.get_total_flops())
            y.sum().backward()
        counts.append({name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()})
    assert counts[:2] == counts[2:]
    assert report(model).served == Network.CONVOLUTIONS


class Scan(torch.Tensor):
    """Data with metadata, which follows it through each operation. So do the operations' names."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Scan):
            first = args[0] if args else kwargs["input"]
            result.history = [*vars(first).get("history", []), function.__name__]
        return result


class Halved(torch.Tensor):
    """A weight that means half of its data, and so has a convolution of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result / 2 if function is torch.conv2d else result


@pytest.mark.parametrize("freeze", [False, True])
def test_subclasses_are_served_and_keep_their_metadata(plain, model, x, freeze):
    accelerate(model, freeze)
    scan = x.as_subclass(Scan)
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            ours, theirs = model(scan), plain(scan)
        assert (type(ours), ours.history) == (Scan, theirs.history)
        assert_close(ours, theirs)
    assert_close(gradients(model, scan), gradients(plain, scan))
    assert not pytorch_convolves(gradients, model, scan)
    assert report(model).served == Network.CONVOLUTIONS


def test_subclasses_that_are_more_than_data_have_their_way(plain, model, x):
    for network in plain, model:
        network.stem._parameters["weight"] = network.stem.weight.as_subclass(Halved)
    assert_close(model.stem(x), plain.stem(x))
    assert_close(model.up(TwoTensor(y := plain.stem(x), -y)).b, plain.up(-y))
    assert report(model).fallbacks == {"up": "an argument is a TwoTensor"}


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        accelerate(gradients)


def test_a_stock_layer_gives_way_to_global_hooks_and_a_patched_function(monkeypatch):
    layer, x = accelerate(nn.Conv2d(3, 3, 1)), torch.ones(1, 3, 4, 4)
    y = layer(x)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: -result):
        assert_close(layer(x), -y)
    monkeypatch.setattr(functional, "conv2d", lambda *arguments: 2 * torch.conv2d(*arguments))
    assert_close(layer(x), 2 * y)
