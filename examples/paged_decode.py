"""One decode step for two requests over a paged cache."""

import numpy as np

import foveal

random = np.random.default_rng(0)
k_cache, v_cache = random.standard_normal((2, 8, 16, 2, 64), np.float32)  # [pages, 16, Hkv, D]
k, v = random.standard_normal((2, 2, 2, 64), np.float32)  # one new token for each request
q = random.standard_normal((2, 8, 64), np.float32)

# With their new tokens, request 0 fills page 5 and 4 slots of page 2; request 1, 9 slots of page 7.
pages = foveal.PageTable([0, 2, 3], indices=[5, 2, 7], last_page_lengths=[4, 9], page_size=16)
queries = [0, 1, 2]
plan = foveal.AttentionPlan(queries, pages, query_heads=8, kv_heads=2, head_size=64)  # each step

foveal.append_kv(k, v, k_cache, v_cache, queries, pages)  # each layer
out = plan.run(q, k_cache, v_cache)
print(out.shape)
