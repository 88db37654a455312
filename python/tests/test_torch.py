import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

REFUSALS = """
import os, stowmem, torch

def refusal(*arguments, **keywords):
    try:
        stowmem.torch.install(*arguments, **keywords)
    except stowmem.Error as error:
        return str(error)

real = torch.__version__
for torch.__version__, words in [("2.10.0", "Upgrade PyTorch"), ("3.0.0a0+git", "any_version")]:
    assert words in refusal("cuda")
torch.__version__ = real
os.environ["CXX"] = "no-such-compiler"
for kind in "cpu", "cuda":
    assert "apt-get install g++" in refusal(kind)
    assert "limit=20G, expected a size" in refusal(kind, limit="20G")
    assert "limt" in refusal(kind, limt="20GiB")
assert "'cuda', 'cpu'" in refusal("mps")
assert "'host'" in refusal(stowmem.Device("cuda"))
torch.empty(1, device="cuda")
assert "at the top of the program" in refusal()
assert torch.cuda.get_allocator_backend() == "native"
"""


def test_an_installation_that_cannot_work_says_what_to_do(apart, standin):
    apart(REFUSALS, STOWMEM_CACHE="empty", **standin)


SETTINGS = """
import stowmem, torch

stowmem.torch.install(limit="64MiB")
stowmem.torch.install(stowmem.Device("host", limit="32MiB"))
pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    tensor = torch.empty(1 << 20, device="cuda")
assert stowmem.torch.device().tags()[0].handed_out_bytes.current >= tensor.nbytes
assert torch.empty(4, dtype=torch.uint8, device="cuda").tolist() == [0xFF] * 4
print(*(stowmem.torch.device(it).held_budget.limit >> 20 for it in ("cuda:1", "cpu")))
"""


def test_keywords_outrank_the_environment_and_pools_ignore_expandable_segments(apart, standin):
    variables = {
        "STOWMEM_CONF": "limit=8MiB, poison=true",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    }
    assert apart(SETTINGS, **variables, **standin) == "64 32\n"


@pytest.fixture
def small_gpt2(tmp_path):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=384, n_embd=32, n_layer=12, n_head=4, bos_token_id=0, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_two_ranks_with_forked_workers_train_alike_and_record_apart(apart, small_gpt2, tmp_path):
    options = ["--steps", "2", "--rounds", "1", "--length", "384", "--ranks", "2", "--workers", "1"]
    script = [EXAMPLES / "finetune.py", "--model", small_gpt2, *options]
    assert "The losses are the same" in apart(script, STOWMEM_LOG="run.csv")
    for rank in range(2):
        replay = [sys.executable, "-m", "stowmem", "replay", tmp_path / f"run.rank{rank}.csv"]
        assert json.loads(subprocess.check_output([*replay, "--json"]))["peak_live"] > 8 << 20
        assert list(tmp_path.glob(f"run.rank{rank}.pid*.csv"))
    assert not (tmp_path / "run.csv").exists()
