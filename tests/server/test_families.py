"""More families of models, planned for or not, held to their own forward pass."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import knowsteer
from knowsteer.models.families import FAMILIES
from knowsteer.models.loading import load_model
from knowsteer.models.packed import Context, NotPackable, PackedModel
from knowsteer.steering.bank import CAPACITY
from knowsteer.steering.check import check_taps
from knowsteer.steering.taps import Taps
from knowsteer_server.cli import DEFAULT_MODEL
from support import servers, setups, tiny
from support.reference import Reference, blocks
from support.served import BFLOAT16, Served, close, prompt_of, push

PLANS = [
    [],
    push(0) + push(1, at="generated"),
    [{"direction": "known", "op": "ablate", "layers": "all", "at": "all"}, *push(2, layers=[2])],
    [{"direction": "unknown", "op": "orthogonalize"}],
]
UNPACKED = {"gpt_oss", "qwen3_5_text", "cohere", "bloom", "mamba"}
REFUSED = {"cohere": "steering layer 0 does not reach its output", "mamba": "a steered pass fails"}
IN_16_BITS = ["qwen3_5_text"]  # vLLM has no float32 kernel for it on a CPU.


def hold_to_the_reference(served):
    def check(index):
        prompt, plan = prompt_of(20 + index, index), PLANS[index]
        return prompt, served.run(prompt, plan, count=4, prompt_scores=True)["choices"][0]

    listed = served.reference.model.config.get_text_config().model_type in FAMILIES
    with ThreadPoolExecutor() as pool:
        for prompt, choice in list(pool.map(check, range(len(PLANS) - (not listed)))):
            served.check(prompt, choice)
    if not listed:
        refused = served.post("/v1/completions", prompt=[5], steering=PLANS[-1])
        assert refused.json()["error"]["param"] == "steering[0].op"


@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_the_embedded_engine(family, folder_of, caplog):
    folder, flags = folder_of(family), [*setups.FLAGS, "--max-model-len=64"]
    with servers.in_thread(folder, profile=folder / "profile", flags=flags) as url:
        hold_to_the_reference(Served(url, "transformers", family, []))
    assert ("slower" in caplog.text) == (family in UNPACKED)


@contextmanager
def on_vllm(family, folder, scratch, *flags):
    module, environment = setups.launcher("vllm")
    flags = [folder, "--engine=vllm", f"--profile={folder / 'profile'}", *flags]
    flags += [*setups.FLAGS, *setups.MEMORY, "--block-size=32", "--max-model-len=64"]
    with servers.as_command(flags, scratch / "log", environment, module) as url:
        yield Served(url, "vllm", family, [])


@pytest.mark.vllm
def test_vllms_transformers_backend_compiled(folder_of, tmp_path):
    with on_vllm("olmo2", folder_of("olmo2"), tmp_path) as served:
        hold_to_the_reference(served)
    assert "Using Transformers modeling backend" in (tmp_path / "log").read_text()


@pytest.mark.families
@pytest.mark.parametrize("family", sorted({*tiny.MORE_FAMILIES} - {"olmo2", *REFUSED, *IN_16_BITS}))
def test_vllm(family, folder_of, tmp_path):
    with on_vllm(family, folder_of(family), tmp_path, "--enforce-eager") as served:
        hold_to_the_reference(served)


@pytest.mark.families
@pytest.mark.parametrize("family", IN_16_BITS)
def test_vllm_in_16_bits(family, folder_of, tmp_path):
    flags, prompt = ["--enforce-eager", "--dtype=bfloat16"], prompt_of(20, 0)
    with on_vllm(family, folder_of(family), tmp_path, *flags) as served:
        choice = served.run(prompt, push(0, alpha=20), return_token_ids=True)["choices"][0]
        assert served.check_roughly(prompt, choice, BFLOAT16) > 2 * BFLOAT16


@pytest.mark.families
@pytest.mark.parametrize("family", REFUSED)
def test_vllm_refuses_what_fails_the_check(family, folder_of, tmp_path):
    with (
        pytest.raises(RuntimeError, match="did not start"),
        on_vllm(family, folder_of(family), tmp_path, "--enforce-eager"),
    ):
        pass
    assert REFUSED[family] in (tmp_path / "log").read_text()


@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_the_notebook(family):
    model, prompt = tiny.model(family), prompt_of(12, 0)
    with knowsteer.steer(model, push(1)) as receipts:
        logits = model(torch.tensor([prompt])).logits[0]
    expected = Reference(model, None).run(prompt, receipts[0]).logprobs
    assert close(logits.log_softmax(-1)[-1].tolist(), expected[-1].tolist())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: 2 * x, "does not reach the next block as it is"),
        (lambda x: x + 1, "not orthogonalized writes to layer 0"),
    ],
)
def test_a_model_that_changes_the_stream_between_blocks_is_refused(change, words):
    model = tiny.model("llama")
    blocks(model)[1].register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
    with pytest.raises(knowsteer.KnowsteerError, match=words):
        check_taps(model, Taps(model, max_tokens=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dummy_weights_whose_blocks_write_next_to_nothing_pass(dtype):
    model = tiny.model("llama").to(dtype)
    for parameter in model.parameters():
        parameter.uniform_(-1e-3, 1e-3)
    taps = Taps(model, max_tokens=1)
    check_taps(model, taps)
    assert taps.bank.free() == CAPACITY


def test_a_window_that_the_packed_pass_would_miss_is_found():
    model = tiny.model("llama")
    model.config.sliding_window = 100  # Llama's attention does not pass it on.
    with pytest.raises(NotPackable, match="plain or sliding"):
        PackedModel(model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_real_weights_pass_both_checks_in_16_bits(dtype):
    model = load_model(DEFAULT_MODEL, dtype=dtype)
    check_taps(model, Taps(model, max_tokens=1))
    assert PackedModel(model).forward([(Context(), [1000])]).isfinite().all()
