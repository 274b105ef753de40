"""Each adapter puts batches on the device, and resumes.

The frameworks are imported in the forked process, since importing one may start CUDA.
"""

from functools import partial

import pytest
import torch

from seekloader import DataLoader
from tests.gpu.support import apart
from tests.support.data import Rows, flat, take

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


placed_by = pytest.mark.parametrize("placer", ["framework", "both"])


def maker(device, placer):
    placing = {"pin_memory": True} if placer == "framework" else {"device": device}
    return partial(DataLoader, Rows(16), 4, shuffle=True, seed=3, num_workers=1, **placing)


def rows_on(device, batch):
    assert batch.device.type == device
    return batch.tolist()


@placed_by
@apart
def test_accelerate(device, tmp_path, placer):
    from accelerate import Accelerator, DataLoaderConfiguration

    make = maker(device, placer)

    def prepared():
        config = DataLoaderConfiguration(non_blocking=True)
        accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config)
        return accelerator, accelerator.prepare(make())

    accelerator, loader = prepared()
    batches = iter(loader)
    rows = rows_on(device, next(batches)) + rows_on(device, next(batches))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    rows += flat(rows_on(device, accelerator.gather_for_metrics(batch)) for batch in loader)
    assert rows == flat(take(make()))


@placed_by
@apart
def test_fabric(device, tmp_path, placer):
    from lightning.fabric import Fabric

    make = maker(device, placer)
    fabric = Fabric(accelerator=device, devices=1)
    loader, resumed = fabric.setup_dataloaders(make(), make())
    batches = iter(loader)
    rows = rows_on(device, next(batches)) + rows_on(device, next(batches))
    fabric.save(tmp_path / "a.ckpt", {"loader": loader})
    fabric.load(tmp_path / "a.ckpt", {"loader": resumed})
    assert rows + flat(rows_on(device, batch) for batch in resumed) == flat(take(make()))


@placed_by
@apart
def test_lightning(device, tmp_path, placer):
    from lightning.pytorch import LightningModule

    from tests.integrations.lightning.harness import trainer_of

    make, rows = maker(device, placer), []

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            rows.extend(rows_on(device, batch))
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = trainer_of(accelerator=device, max_steps=2, default_root_dir=tmp_path)
    trainer.fit(Module(), make())
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    trainer = trainer_of(accelerator=device, max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(Module(), make(), ckpt_path=path)
    assert rows == flat(take(make()))


@apart
def test_trainer(device, tmp_path):
    from transformers import TrainingArguments

    from seekloader.integrations.transformers import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.rows = torch.nn.Parameter(torch.ones(())), []

        def forward(self, row):
            self.rows += rows_on(device, row)
            return {"loss": self.weight * row.sum()}

    def train(checkpoint=None):
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            per_device_train_batch_size=4,
            num_train_epochs=1,
            save_steps=2,
            disable_tqdm=True,
            report_to=[],
        )
        model = Model()
        Trainer(model, arguments, train_dataset=[{"row": i} for i in range(16)]).train(checkpoint)
        return model.rows

    whole = train()
    assert sorted(whole) == list(range(16))
    assert train(str(tmp_path / "checkpoint-2")) == whole[8:]


@apart
def test_accelerate_leaves_the_loaders_own_device_if_it_places_nothing(device):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu", device_placement=False)
    loader = accelerator.prepare(DataLoader(Rows(8), 4, device="meta"))
    assert [batch.is_meta for batch in loader] == [True, True]
