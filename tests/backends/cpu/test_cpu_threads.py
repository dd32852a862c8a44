"""The core's threads: equal bits for any number, and PyTorch's own left as they were."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moefuse
from tests.support.cases import INT4, Layer
from tests.support.native import load_pair, native_only


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 328), (9, 328), (300, 328), (1, 3400), (2, 3400)]
)
def test_a_layer_gives_the_same_bits_on_any_number_of_threads(cpu_target, tokens, hidden):
    layer = Layer(INT4, (6, hidden, 200), "cpu")
    x, weights, ids = layer.inputs(tokens, 3, torch.float32)
    x[:, ::50] *= 100  # outliers, which the threads find in any order
    results = []
    for count in 1, 2, 5, 19:
        with threads(count):
            results += [moefuse.fused_experts(x, layer.experts, weights, ids) for _ in range(3)]
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_model_gives_the_same_bits_on_any_number_of_threads(tokens, tmp_path):
    model, _ = load_pair(tmp_path, "qwen2_moe", {"quantize": "int4"})
    ids, results = torch.randint(3, 96, (2, tokens + 100)), []
    options = {"max_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}
    for count in 1, 2, 7:
        with threads(count), native_only(model):
            results.append(torch.stack(model.generate(ids, eos_token_id=None, **options).logits))
    assert all(torch.equal(results[0], other) for other in results)


def test_python_threads_may_share_a_model(tmp_path):
    model, _ = load_pair(tmp_path, "mixtral", {"quantize": "int4"})
    prompts = torch.randint(3, 96, (6, 1, 20))

    def generate(ids):
        return model.generate(ids, max_new_tokens=20, eos_token_id=None).tolist()

    with threads(2), native_only(model), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, prompts)) == list(map(generate, prompts))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_generating_gives_back_its_threads(is_interrupted, tmp_path):
    model, _ = load_pair(tmp_path, "mixtral")
    seen = []

    def watch(ids, scores):
        seen.append(torch.get_num_threads())
        if is_interrupted:
            raise KeyboardInterrupt
        return scores

    with threads(3), contextlib.suppress(KeyboardInterrupt):
        try:
            model.generate(torch.tensor([[5, 6]]), max_new_tokens=1, logits_processor=[watch])
        finally:
            seen.append(torch.get_num_threads())
    assert seen == [1, 3]


@pytest.mark.parametrize("operation", [torch.exp, torch.tanh, lambda x: x @ x])
def test_work_between_tokens_wakes_no_other_thread(operation, tmp_path):
    """They would go on spinning, on the cores of the next step. MKL counts its threads apart."""
    model, _ = load_pair(tmp_path, "mixtral")
    x, shares = torch.rand(400, 400), []

    def watch(ids, scores):
        time.sleep(0.1)  # until idle threads are asleep
        own, everyone = time.thread_time(), time.process_time()
        while time.thread_time() < own + 0.05:
            operation(x)
        shares.append((time.process_time() - everyone) / (time.thread_time() - own) - 1)
        return scores

    with threads(2):
        settings = torch.__config__.parallel_info()
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=1, logits_processor=[watch])
        assert torch.__config__.parallel_info() == settings
    assert shares[0] < 0.1


def test_a_signal_stops_a_long_prompt(tmp_path):
    model, _ = load_pair(tmp_path, "mixtral")
    ids = torch.randint(96, (1, 400_000))  # minutes of work

    def interrupt(number, frame):
        raise TimeoutError

    previous, start = signal.signal(signal.SIGALRM, interrupt), time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        with pytest.raises(TimeoutError):
            model(ids, logits_to_keep=1)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 15
