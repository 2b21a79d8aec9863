import pytest
import torch

from spectre_runtime.engine.cpu import kernels

USABLE = {
    kernels.pack_fp16: kernels.has_fbgemm(),
    kernels.pack_bf16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
}


@pytest.mark.parametrize("pack", USABLE, ids=lambda pack: pack.__name__)
def test_unpacking_gives_the_weights_back(pack):
    if not USABLE[pack]:
        pytest.skip("this CPU lacks the kernel")
    weight = torch.randint(-64, 64, (70, 48), generator=torch.Generator().manual_seed(0)) / 32
    packed = pack(weight.clone())
    assert torch.equal(packed.multiply(torch.eye(48)).T, weight)
    assert torch.equal(packed.unpack().float(), weight)
