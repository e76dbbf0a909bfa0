"""Training follows PyTorch's: the digits example, and two processes against one."""

import os
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

import faltung
from faltung.torch import accelerate, explain, report

PROCESSES = 2


def test_the_digits_loss_curve_follows_pytorchs(capsys):
    import train_digits  # here, so that the workers below need not load scikit-learn

    theirs, ours = train_digits.main()
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=0.02, atol=0)
    assert ours.losses[-1] < ours.losses[0] / 10
    assert ours.accuracy > 0.95
    assert "3 on faltung, 0 on PyTorch" in capsys.readouterr().out


def test_a_compiled_network_learns_digits_as_well_as_pytorch():
    import train_digits
    from support.dynamo_harness import Block

    def normed():
        torch.manual_seed(0)
        head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 4 * 4, 10)
        return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), Block(), *head)

    images, labels = train_digits.digits()
    fast = torch.compile(normed(), backend="faltung", dynamic=False)
    theirs, ours = (train_digits.train(model, images, labels) for model in (normed(), fast))
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=0.05, atol=0)
    assert theirs.accuracy > 0.95
    assert ours.accuracy >= theirs.accuracy - 0.01
    assert not explain(fast, images[: train_digits.BATCH]).fallbacks


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 2, 2, 2)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train(model, share=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.randn(4, 6, 3, 8, 8, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        (model(batch[share]) - 1).square().mean().backward()
        optimizer.step()
    return model


def work(rank, folder):
    warnings.filterwarnings("error", "Grad strides do not match")
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=90), PROCESSES, rank
    )
    model = accelerate(network())
    with faltung.options(deterministic=True):  # or layers so small would be left to PyTorch
        train(nn.parallel.DistributedDataParallel(model), slice(rank, None, PROCESSES))
    assert len(report(model).served) == 3
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_distributed_data_parallel_matches_one_process(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=os.environ | loopback)
        for rank in range(PROCESSES)
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0] * PROCESSES
    finally:
        for worker in workers:
            worker.kill()
    want = train(network()).state_dict()
    for rank in range(PROCESSES):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), want)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
