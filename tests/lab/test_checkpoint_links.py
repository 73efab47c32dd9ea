"""On NFS, a trial's Python leaves alone the file that kept/ holds by a link."""

import os

from tests.support.checkpoint_links import OLD, run


def test_torch_save_leaves_the_link_whole(saved):
    file, kept = saved
    os.link(file, kept)
    run(file, "import torch; torch.save([1], 'ckpt.pt'); assert torch.load('ckpt.pt') == [1]")
    assert kept.read_bytes() == OLD
