"""DataLoader.from_torch on the loaders of PyTorch Geometric and MONAI."""

import json

import monai
import pytest
import torch
import torch_geometric
from monai.data.utils import set_rnd
from torch_geometric.data import Data
from torch_geometric.loader import DynamicBatchSampler, NeighborLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from seekloader import DataLoader


def graphs():
    def graph(row):
        nodes = torch.arange(2 + row % 4)
        edges = torch.stack([nodes, nodes.roll(1)])
        return Data(x=nodes[:, None] + row / 10, edge_index=edges, y=torch.tensor([float(row)]))

    return [graph(row) for row in range(20)]


class GraphModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = GCNConv(1, 1)

    def forward(self, batch):
        pooled = global_mean_pool(self.layer(batch.x, batch.edge_index), batch.x_batch)
        return (pooled[:, 0] - batch.y).square().mean()


def graph_loader(**arguments):
    return torch_geometric.loader.DataLoader(graphs(), follow_batch=["x"], **arguments)


class CropModel(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, batch):
        return super().forward(batch["image"].as_tensor().flatten(1) / 1e4).square().mean()


def crop_loader(**arguments):
    """Two crops of each of 12 equal images. A crop's values tell where it was taken."""
    image = torch.arange(10_000.0).reshape(1, 100, 100)
    crops = monai.transforms.RandSpatialCropSamplesd("image", (2, 2), 2, random_size=False)
    rows = [{"image": image, "row": row} for row in range(12)]
    dataset = monai.data.Dataset(rows, monai.transforms.Compose([crops]))
    return monai.data.DataLoader(dataset, batch_size=2, **arguments)


def train(kind, build, cut=None):
    """The losses of two epochs. After `cut` steps the loader is built anew, from its state."""
    torch.manual_seed(0)
    model, loader, losses = kind(), build(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    while loader.epoch < 2:
        for batch in loader:
            optimizer.zero_grad()
            (loss := model(batch)).backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == cut:
                state, loader = json.dumps(loader.state_dict()), build()
                loader.load_state_dict(json.loads(state))
                break
    return losses


@pytest.mark.parametrize("workers", [0, 2])
def test_graph_batches_are_those_of_pytorch_geometric(workers):
    theirs = graph_loader(batch_size=3, num_workers=workers)
    for batch, wanted in zip(DataLoader.from_torch(theirs), theirs, strict=True):
        assert type(batch) is type(wanted)
        torch.testing.assert_close(batch.to_dict(), wanted.to_dict())
        assert batch[1].y == wanted[1].y


@pytest.mark.parametrize("workers", [0, 2])
def test_a_graph_run_resumes(workers):
    def build():
        return DataLoader.from_torch(graph_loader(batch_size=4, shuffle=True, num_workers=workers))

    whole = train(GraphModel, build)
    assert len(set(whole)) == 10
    assert train(GraphModel, build, cut=7) == whole


def test_a_graph_run_with_a_batch_sampler_resumes():
    def build():
        sampler = DynamicBatchSampler(graphs(), max_num=12, shuffle=True)
        return DataLoader.from_torch(graph_loader(batch_sampler=sampler))

    whole = train(GraphModel, build)
    assert train(GraphModel, build, cut=len(whole) - 3) == whole


def test_monai_keeps_its_collation_and_the_seeding_of_its_workers():
    theirs = crop_loader(num_workers=2)
    ours = DataLoader.from_torch(theirs)
    assert [batch["row"].tolist() for batch in ours] == [batch["row"].tolist() for batch in theirs]
    crops = [
        crop for _ in range(2) for batch in ours for crop in batch["image"][:, 0, 0, 0].tolist()
    ]
    assert len(crops) == 48
    assert len(set(crops)) >= 46


@pytest.mark.parametrize("workers", [0, 2])
def test_a_monai_run_resumes_with_the_same_crops(workers):
    def build():
        return DataLoader.from_torch(
            crop_loader(shuffle=True, num_workers=workers), seed_fn=set_rnd
        )

    assert train(CropModel, build, cut=8) == train(CropModel, build)


@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
def test_loaders_with_an_iteration_of_their_own_are_refused():
    with pytest.raises(TypeError, match="NeighborLoader has its own _get_iterator"):
        DataLoader.from_torch(NeighborLoader(graphs()[3], [2]))
    with pytest.raises(TypeError, match="ThreadDataLoader has its own __iter__"):
        DataLoader.from_torch(monai.data.ThreadDataLoader(range(4)))
