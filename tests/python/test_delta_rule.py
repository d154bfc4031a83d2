import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import foveal
from oracle import relative_error


def test_prefill_and_then_decode_match_transformers():
    q, k, v = torch.randn(3, 2, 100, 4, 32)
    log_decay, beta = -torch.rand(2, 100, 4) / 10, torch.rand(2, 100, 4)
    wanted, last = torch_recurrent_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    state = torch.zeros(2, 4, 32, 32)
    for part in (slice(0, 98), slice(98, 99), slice(99, 100)):
        arrays = (x[:, part].transpose(1, 2) for x in (q, k, v, log_decay, beta))
        out = foveal.gated_delta_rule(*arrays, state, normalize=True)
        assert relative_error(out.transpose(1, 2), wanted[:, part]) < 1e-5
    assert relative_error(state, last) < 1e-5
