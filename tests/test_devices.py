"""Every job and model family on a pretend GPU, and what is said when a GPU fails."""

import json
import shutil
import warnings
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

import cases
import fedlens
import helpers
from fedlens import devices, hardware
from fedlens.errors import FedlensError
from fedlens.tables.fraud.training import NetworkName
from pretend_gpu import NAME, pretend_gpu

SHORT = {job: [*settings, "training.rounds=2"] for job, settings in cases.SETTINGS.items() if job in cases.WITH_ROUNDS}


@pytest.fixture
def card():
    with pretend_gpu() as card:
        yield card


def test_the_pretend_card_refuses_what_a_real_one_does(card):
    there, here = hardware.tensor(np.ones(3)), torch.ones(3)
    for mistake in (lambda: there + here, there.numpy, lambda: here[there.long()], lambda: there[1:] * here[1:]):
        with pytest.raises((RuntimeError, TypeError), match=r"two devices|on the card"):
            mistake()
    with pytest.raises(RuntimeError, match="training mode"):
        nn.GRU(3, 2).to(hardware.device()).eval()(there[None].float())[0].sum().backward()
    assert (there * 2).cpu().numpy().tolist() == [2, 2, 2]


@pytest.mark.parametrize("job", cases.JOBS)
def test_a_job_and_its_commands_keep_to_one_device(prepared, job, tmp_path):
    case = prepared(job)
    rows = case.files[1]
    if job == "fedshap_gan":
        rows = shutil.copytree(rows / "4", tmp_path / "images" / "4").parent
    with pretend_gpu() as card:
        result = helpers.run(tmp_path, case.files[1:], *SHORT.get(job, case.settings), job=job, **case.inputs)
        helpers.cli("explain", result.folder, rows, "--out", tmp_path / "why.csv", "--device", "cuda")
        on_card = json.loads(helpers.cli("evaluate", result.folder, rows, stream="stdout"))
    assert card.calls > 100
    assert set(result.summary["devices"].values()) == {f"cuda:0 ({NAME})"}
    on_cpu = json.loads(helpers.cli("evaluate", result.folder, rows, "--device", "cpu", stream="stdout"))
    assert on_card["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.005)


def test_every_fraud_network_trains_on_the_card(prepared, card, tmp_path):
    case, networks = prepared("fraud_fedavg"), f"fraud.networks={','.join(get_args(NetworkName))}"
    result = helpers.run(tmp_path, case.files[1:], *SHORT[case.job], networks, "resampling.ratios=0", job=case.job)
    tried = {one["network"] for one in result.summary["fraud"]["candidates"]}
    assert tried - {"regression"} == set(get_args(NetworkName))  # the regression is listed only where it is kept


def test_a_backbone_runs_on_the_card(prepared, tmp_path):
    case, (backbone, _) = prepared("fedshap_gan"), cases.tiny_backbone(tmp_path, "resnet")
    with pretend_gpu():
        result = helpers.run(tmp_path, case.files[1:], *SHORT[case.job], f"network.backbone={backbone}", job=case.job)
    assert result.summary["metrics"]["accuracy"] > 0.2


@pytest.mark.parametrize("tolerance", [0, 0.01])
def test_sampled_values_on_the_card_equal_the_cpus(tmp_path, tolerance):
    rows = helpers.patients(600).assign(**{f"x{n}": np.random.default_rng(n).normal(size=600) for n in range(12)})
    folder = helpers.run(tmp_path, [rows[:300], rows[300:]], "data.target=outcome", *helpers.NO_AUDIT).folder

    def values():
        return fedlens.load(folder).with_settings(tolerance=tolerance, evaluations=5000).attribute(rows[:3]).values

    with pretend_gpu():
        found = values()
    np.testing.assert_allclose(found, values(), atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self, _inputs=0, outputs=1):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.cell(x[:, :, None])[0].mean(1))


def test_a_users_recurrent_network_is_explained_after_training(prepared, card, tmp_path):
    case = prepared("fedshap_fcm")
    folder = helpers.run(tmp_path, case.files[1:], *SHORT[case.job], network="test_devices.Recurrent")
    assert np.isfinite(fedlens.load(folder, Recurrent()).attribute(helpers.patients(2)).values).all()
    assert torch.backends.cudnn.enabled


def test_a_sites_images_go_to_the_card_in_blocks(card, tmp_path):
    from fedlens.images.site_images import ImagePart

    pixels = torch.zeros(500, 8, 8, 1, dtype=torch.uint8)
    part = ImagePart(pixels, hardware.tensor(np.zeros(500)), np.zeros(1), np.arange(500), [])
    assert part.batch(hardware.tensor(np.arange(10))).is_cuda
    assert card.most_bytes_sent == 10 * 64


def test_a_gpu_computes_without_tf32_and_in_a_fixed_order(card):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    fedlens.use_device("cuda")
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (False, False)
    assert torch.are_deterministic_algorithms_enabled()


def test_a_kernel_that_has_no_fixed_order_runs_without_a_warning(card):
    with warnings.catch_warnings(record=True) as shown:
        fedlens.use_device("cuda")
        warnings.warn("upsample_bicubic2d_backward_out_cuda does not have a deterministic implementation", stacklevel=1)
        warnings.warn("another matter", stacklevel=1)
    assert [str(one.message) for one in shown] == ["another matter"]


def test_a_users_own_kernel_that_has_no_fixed_order_is_still_named(card):
    with warnings.catch_warnings(record=True) as shown:
        fedlens.use_device("cuda")
        for kernel in ("adaptive_avg_pool2d_backward_cuda", "ctc_loss_backward_gpu"):
            warnings.warn(f"{kernel} does not have a deterministic implementation", stacklevel=1)
    assert [str(one.message).split()[0] for one in shown] == ["ctc_loss_backward_gpu"]


@pytest.mark.parametrize(("name", "cause"), [("cuda:7", "cuda:7 was asked for"), ("gpu", "not 'gpu'")])
def test_a_device_that_is_not_there_is_not_replaced_by_the_cpu(name, cause, tmp_path):
    with pytest.raises(FedlensError, match=cause):
        helpers.cli("run", "fedshap_fcm", "--device", name, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "ran out of memory on its GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "ran out of memory on its GPU"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "too old for its torch"),
    ],
)
def test_a_gpus_failure_at_a_site_is_said_in_plain_words(prepared, tmp_path, monkeypatch, error, cause):
    def fail(*_given):
        raise error

    monkeypatch.setattr("fedlens.tables.models.network.train_locally", fail)
    case = prepared("fedshap_fcm")
    with pytest.raises(FedlensError, match=f"Site 'site-1' .*{cause}"):
        helpers.run(tmp_path, case.files, *case.settings, "training.server_optimiser=average")
    with pytest.raises(FedlensError, match="pass --device cpu"), devices.failures_named():
        fail()
