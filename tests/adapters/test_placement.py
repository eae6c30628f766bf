import pytest
import torch

import probekit as pk
import small
import tiny
from probekit.loading.devices import find_device


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_keeps_in_float32_what_transformers_does(tmp_path, family, dtype):
    def dtypes(module):
        return {n: t.dtype for n, t in (*module.named_parameters(), *module.named_buffers())}

    (module := tiny.module(family)).save_pretrained(tmp_path)
    expected = dtypes(type(module).from_pretrained(tmp_path, dtype=dtype))
    seen = []
    recipe = {"model": {"use": "hf", "name": str(tmp_path), "dtype": dtype}, "analyses": []}
    pk.run(
        recipe
        | {"stages": {"s": {"probes": [lambda c: seen.append(dtypes(c.model.module)) or []]}}}
    )
    cast = pk.wrap(tiny.module(family), dtype=dtype), tiny.model(family).to(dtype)
    assert [*seen, *(dtypes(each.module) for each in cast)] == [expected] * 3


def test_the_dtype_is_part_of_the_key(tmp_path, events):
    def reused(dtype):
        model = {"use": small.SmallNet, "dtype": dtype}
        return pk.run(small.recipe(model=model), tmp_path / "out").run["cells"][0]["reused"]

    assert [reused(each) for each in ("float32", "float64", "float32")] == [False, False, True]


def test_under_slurm_only_the_jobs_own_gpus_are_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_GPUS", "2,3")
    assert [find_device(name).index for name in ("cuda", "cuda:3")] == [2, 3]
    with pytest.raises(pk.InputError, match=r"GPUs \[2, 3\]"):
        find_device("cuda:0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # it sees only its own, from 0
    assert find_device("cuda:0").index == 0
