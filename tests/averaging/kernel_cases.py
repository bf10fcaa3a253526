"""The Triton kernels against float64, on any device. Run as a program, it needs torch and triton.

TRITON_INTERPRET=1 python -m tests.averaging.kernel_cases cpu  # the arithmetic, interpreted
python -m tests.averaging.kernel_cases compile                 # machine code for A100 and H100
"""

import itertools
import sys

import torch

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def arithmetic(device):
    from scale_bema.averaging import triton_kernels

    torch.manual_seed(0)
    sizes = (0, 1, triton_kernels.BLOCK, 2 * triton_kernels.BLOCK + 3)
    for size, dtype, alpha in itertools.product(sizes, DTYPES, (0.0, -0.37)):
        ema, theta, theta0 = torch.randn(3, size, device=device)
        theta = theta.to(dtype)
        terms = [ema, theta, theta0] if alpha else [ema]
        moved = alpha * (theta.double() - theta0.double())

        # A slice of a flat buffer, at an odd address, whose neighbours must stay as they are.
        buffer = torch.full([size + 2], 7.0, dtype=dtype, device=device)
        nan_flag = torch.zeros((), device=device)
        triton_kernels.read_into(buffer[1:-1], terms, alpha, nan_flag)
        # A GPU rounds to nearest. The interpreter is allowed to truncate.
        rounding = torch.finfo(dtype).eps / (1 if device == "cpu" else 2)
        torch.testing.assert_close(buffer[1:-1].double(), ema + moved, rtol=rounding, atol=1e-6)
        assert (buffer[0], buffer[-1], nan_flag) == (7, 7, 0)

        for beta in (0.03, 0.8, 1):
            state = ema.clone()
            triton_kernels.update(state, [theta, theta, theta0] if alpha else [theta], alpha, beta)
            expected = (1 - beta) * ema.double() + beta * (theta + moved)
            exact = beta == 1 and not alpha
            torch.testing.assert_close(state.double(), expected, rtol=0, atol=0 if exact else 2e-6)

    for bad, place in itertools.product((torch.nan, -torch.inf), (0, sizes[-1] - 1)):
        values, nan_flag = torch.ones(sizes[-1], device=device), torch.zeros((), device=device)
        values[place] = bad
        triton_kernels.read_into(torch.empty_like(values), [values], 0.0, nan_flag)
        assert not nan_flag.isfinite()


def compiles():
    """Triton carries its own assembler, so this needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from scale_bema.averaging import triton_kernels

    pointers = {"base": "*fp32", "plus": "*bf16", "minus": "*fp32", "alpha": "fp32"}
    for kernel, first, last in [
        (triton_kernels.update_kernel, {"state": "*fp32"}, {"beta": "fp32", "beta_at": "*fp32"}),
        (
            triton_kernels.update_kernel,
            {"state": "*fp32"},
            {"beta": "fp32", "beta_at": "constexpr"},
        ),
        (triton_kernels.read_kernel, {"out": "*bf16"}, {"nan_flag": "*fp32"}),
    ]:
        constants = {name: None for name, kind in last.items() if kind == "constexpr"}
        constants |= {"CORRECTED": True, "BLOCK": triton_kernels.BLOCK}
        signature = (
            first | pointers | last | {"count": "i64"} | dict.fromkeys(constants, "constexpr")
        )
        for capability in (80, 90):
            source = ASTSource(kernel, signature, constants)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"]
            products = [line for line in compiled.asm["ttir"].splitlines() if "arith.muli" in line]
            assert products and all(": i64" in line for line in products), products


if __name__ == "__main__":
    compiles() if sys.argv[1] == "compile" else arithmetic(sys.argv[1])
    print("passed")
