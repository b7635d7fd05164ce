"""What one tap adds to a CUDA graph: the compiler's kernels for `steering.ops`, and our own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from knowsteer.models.shape import ModelShape
from knowsteer.steering import ops
from knowsteer.steering.bank import Bank, BankSize
from knowsteer.steering.plan import Action, random_direction
from knowsteer.steering.program import lower
from knowsteer_server.engines.vllm import kernel

_WIDTH, _INNER, _LAYERS = 2304, 9216, 26  # Gemma 2 2B's last projections.


def main() -> None:
    device, shape = torch.device("cuda"), ModelShape(model_type="llama", n_layers=1, d_model=_WIDTH)
    bank, vector = Bank(_WIDTH, BankSize(4, 4), device), random_direction(0, _WIDTH)
    removal, push = (
        Action({}, "orthogonalize", vector, 0, (0,), 0, None),
        Action({}, "add", vector, 1, (0,), 0, None),
    )
    plan = bank.load(lower([removal, push], shape))
    bank.write()
    used = torch.frombuffer(bytearray(plan.ids(0, 1)), dtype=torch.int32).to(device)
    weights = torch.randn(_LAYERS, _INNER, _WIDTH, device=device, dtype=torch.bfloat16) / 100
    ids, mlp = used.new_zeros(1, shape.n_taps), shape.sublayer_taps(0)[1]

    def stock(written: Tensor, residual: Tensor) -> Tensor:
        return torch.rms_norm(written + residual, [_WIDTH]).repeat(1, _INNER // _WIDTH)

    def traced(written: Tensor, residual: Tensor) -> Tensor:
        wide = written.float()
        wide = wide + ops.project(wide, ids[:, mlp], bank.vectors, bank.rows, None)
        wide = wide + ops.steer(wide + residual, ids[:, 0], *bank.buffers)
        return stock(wide.to(written.dtype), residual)

    def ours(written: Tensor, residual: Tensor, early: bool = True) -> Tensor:
        kernel.tap(written, residual, ids, mlp, 0, bank, None, ids, None, 0.0, early)
        return compiled(written, residual)

    def microseconds(after: Callable[[Tensor, Tensor], Tensor]) -> float:
        def layers() -> None:
            x = start
            for weight in weights:
                x = after(x @ weight, residual)

        start, residual = torch.randn_like(weights[0, :, 0])[None], weights[0, :1].clone()
        return float(do_bench_cudagraph(layers, rep=100, return_mode="median")) * 1000 / _LAYERS

    compiled, by_compiler = torch.compile(stock), torch.compile(traced)
    print(f"{torch.cuda.get_device_name()}, one token. Microseconds added to each layer:")
    for name, row in (("idle", 0 * used), ("in use", used)):
        ids[0], base = row, microseconds(compiled)
        late = microseconds(partial(ours, early=False)) - base
        print(
            f"{name}: compiler {microseconds(by_compiler) - base:.2f}, ours "
            f"{microseconds(ours) - base:.2f}, ours with no early start {late:.2f} (to {base:.2f})"
        )


if __name__ == "__main__":
    main()
