"""Results on disk, so that a killed benchmark resumes."""

import torch

from captum_gpex.storage.archive import atomic


def kept(path, compute):
    """What the file holds, which is computed if it is not there yet."""
    if not path.exists():
        value = compute()
        with atomic(path) as temporary:
            torch.save(value, temporary)
    return torch.load(path)
