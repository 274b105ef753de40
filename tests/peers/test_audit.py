"""The verdicts of `check` and `describe` on other people's datasets, transforms and samplers."""

import random

import webdataset as wds
from lhotse import CutSet
from lhotse.dataset import SimpleCutSampler
from lhotse.testing.dummies import dummy_cut
from monai.data import Dataset as MonaiDataset
from monai.transforms import Compose, RandSpatialCrop
from torch.utils import data

from seekloader import DataLoader, check_loader, describe
from tests.support.crops import IMAGE, Crops


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_webdatasets_unseeded_shuffle_cannot_be_replayed(tmp_path):
    path = str(tmp_path / "rows.tar")
    with wds.TarWriter(path) as tar:
        for row in range(32):
            tar.write({"__key__": f"{row:03}", "cls": row})

    def make(**seed):
        rows = wds.WebDataset([path], shardshuffle=False).shuffle(16, **seed)
        return DataLoader(rows.decode().map(lambda sample: sample["cls"]), 4)

    report = check_loader(make, ranks=1, key=int)
    assert kinds(report) == ["resume"], report
    assert "cannot be replayed" in report.findings[0].cause
    assert "no seed" in describe(make()).problems[0]
    report = check_loader(lambda: make(rng=random), ranks=1, key=int)
    assert report.ok and not report.warnings, report
    assert not describe(make(rng=random)).problems


def test_albumentations_repeats_its_noise_in_torchs_workers_and_not_in_ours():
    def make(kind=DataLoader):
        return kind(Crops(16), 2, num_workers=2)

    assert describe(make(data.DataLoader)).problems[0].startswith("own generator")
    assert kinds(check_loader(lambda: make(data.DataLoader), ranks=1)) == ["same-noise"]
    assert not describe(make()).problems
    report = check_loader(make, ranks=1)
    assert report.ok and not report.warnings, report


def test_monai_repeats_its_noise_in_torchs_workers():
    def make():
        transform = Compose([RandSpatialCrop((1, 1)), float]).set_random_state(7)
        return data.DataLoader(MonaiDataset([IMAGE[None]] * 16, transform), 2, num_workers=2)

    assert kinds(check_loader(make, ranks=1)) == ["same-noise"]
    assert describe(make()).problems[0].startswith("own generator")


class Durations(data.Dataset):
    def __getitem__(self, cuts):
        return [cut.duration for cut in cuts]


def test_lhotses_cuts_are_the_rows():
    def make(**ranks):
        cuts = CutSet.from_cuts(dummy_cut(number) for number in range(24))
        sampler = SimpleCutSampler(cuts, max_cuts=3, shuffle=True, **ranks)
        return DataLoader(Durations(), batch_size=None, sampler=sampler, shard=False)

    report = check_loader(make, resume_ranks=2)
    assert report.ok and "24 samples in 4 steps" in report.summary, report
    report = check_loader(lambda: make(world_size=1, rank=0), resume_ranks=2)
    assert kinds(report) == ["duplicated"], report
