"""A design computes only the shard that its process group assigns to it."""

import torch

from w2s_torch.solvers import FeatureDesign, KernelDesign
from w2s_torch.utils.distributed import ProcessGroup


class LocalGroup(ProcessGroup):
    """A group whose reduction returns this process's own term."""

    def all_reduce_sum(self, tensor):
        return tensor


def test_derived_feature_design_reads_only_its_shard():
    x, residual = torch.randn(2, 9, 3, generator=torch.Generator().manual_seed(0)).double()
    design = FeatureDesign(x, group=LocalGroup(rank=1, world_size=2))
    derived = design.rescale(torch.full((3,), 2.0).double()).materialize()
    torch.testing.assert_close(derived.backward(residual), x[4:].T @ residual[4:] / 2)


def test_kernel_factor_keeps_the_group():
    group = LocalGroup(rank=1, world_size=2)
    for gram in (torch.eye(6), torch.eye(6).reshape(3, 2, 3, 2)):
        assert KernelDesign(gram, group=group).to_feature_design(center=False)[0].group is group
