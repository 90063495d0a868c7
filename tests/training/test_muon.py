"""The optimizer, against an SVD and against torch's own."""

import copy

import pytest
import torch
from torch.testing import assert_close

from ruqlm_hf.training.muon import Muon, orthogonalise, split_parameters


def optimizer(weights, **group):
    return Muon([{"params": weights, "lr": 0.1, **group}], 0.95, (0.9, 0.99), 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.tensor([1e-6, 1, 1e4]).view(3, 1, 1)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices, dtype) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    assert (core - values.diag_embed()).abs().max() < 0.05


def test_batching_matrices_changes_no_update():
    torch.manual_seed(0)
    together = [torch.randn(shape, requires_grad=True) for shape in [(8, 8), (12, 8), (8, 8), (12, 8)]]
    alone = copy.deepcopy(together)
    optimizers = [optimizer(weights, muon=True, weight_decay=0.1) for weights in [together, *([w] for w in alone)]]
    for _ in range(3):
        for first, second in zip(together, alone, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        for each in optimizers:
            each.step()
    assert_close(together, alone)


def test_a_step_has_the_size_and_direction_of_torchs_muon():
    torch.manual_seed(0)
    ours, stock = (torch.zeros(48, 16, requires_grad=True) for _ in range(2))
    ours.grad = stock.grad = torch.randn(48, 16)
    optimizer([ours], muon=True).step()
    torch.optim.Muon([stock], lr=0.1).step()
    assert ours.norm().item() == pytest.approx(stock.norm().item(), rel=0.03)
    assert_close(ours.norm(dim=1), ours.norm(dim=1).mean().expand(48), rtol=1e-3, atol=0)
    assert torch.cosine_similarity(ours, stock, dim=1).min() > 0.99


def test_the_other_groups_take_torchs_adamw():
    ours = torch.randn(5, 3, requires_grad=True)
    stock = copy.deepcopy(ours)
    optimizers = optimizer([ours], weight_decay=0.1), torch.optim.AdamW([stock], 0.1, (0.9, 0.99), weight_decay=0.1)
    for _ in range(3):
        ours.grad = stock.grad = torch.randn(5, 3)
        for each in optimizers:
            each.step()
    assert_close(ours, stock)


def test_a_zero_gradient_moves_nothing():
    weight = torch.ones(4, 4, requires_grad=True)
    weight.grad = torch.zeros(4, 4)
    optimizer([weight], muon=True).step()
    assert (weight == 1).all()


def test_only_the_blocks_matrices_go_to_muon(tiny_model):
    groups = split_parameters(tiny_model("nanoslm", tie_word_embeddings=False))
    assert [len(group) for group in groups] == [12, 3, 10]
