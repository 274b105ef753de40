"""Datasets that hold tables."""

from torch.utils.data import Dataset


class Holder(Dataset):
    """Holds whatever it is given. Its rows are their indices, as many as its first table has."""

    def __init__(self, size=None, **attributes):
        vars(self).update(attributes)
        self.size = len(next(iter(attributes.values()))) if size is None else size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


def files(rows, root="/data"):
    return [f"{root}/class{row % 3}/{row}.jpg" for row in rows]
