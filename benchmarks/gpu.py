"""Every check and benchmark that needs a GPU, unattended, with the most valuable first.

Run it again with the same folder, and it goes on with the steps that have no result yet. It exits
with 0 if all have passed, 1 if any has failed, and otherwise with 3.
"""

import argparse
import shlex
import sys
from pathlib import Path

from benchmarks.steps import PASSED, Record, Stage, Step, run

_MACHINE = (
    "import os, torch, vllm; gpu = torch.cuda.is_available(); "
    "print(torch.cuda.get_device_name() if gpu else 'No GPU', 'with', os.cpu_count(), 'cores;', "
    "'vLLM', vllm.__version__, 'torch', torch.__version__, 'CUDA', torch.version.cuda); "
    "gpu and os.system('nvidia-smi --query-gpu=driver_version,memory.total --format=csv')"
)
_KERNEL_TESTS = "tests/server/test_kernel.py"
# The playground's tests need a browser, and no GPU.
_SERVER_TESTS = (
    f"tests/server --ignore={_KERNEL_TESTS} --ignore=tests/server/test_playground.py "
    "--continue-on-collection-errors"
)


def stages(questions: Path | None, *, rehearsal: bool) -> list[Stage]:
    """A rehearsal has the same steps, at sizes that a CPU can run."""

    def step(name: str, module: str, both: str, *, real: str = "", small: str = "") -> Step:
        flags = shlex.split(f"{both} {small if rehearsal else real}")
        return Step(name, [sys.executable, "-m", module, *flags])

    def tests(name: str, paths: str, *, real: str, small: str) -> Step:
        return step(
            name, "pytest", f"{paths} -q -n0 --tb=short", real=f"-m gpu {real}", small=small
        )

    def speed(name: str, model: str, cases: str, seconds: int) -> Stage:
        both = f"--embedded --levels http --cases {cases}"
        small = "--models tiny --requests 2 --output-tokens 4 --rounds 1"
        one = step(name, "benchmarks.speed", both, real=f"--models {model}", small=small)
        return Stage([one], seconds)

    asked = shlex.quote(f"--questions={questions}") if questions else ""
    correctness = [
        Step("machine", [sys.executable, "-c", _MACHINE]),
        tests("kernel", _KERNEL_TESTS, real="", small="-k exactly"),
        tests(
            "server",
            _SERVER_TESTS,
            real="-n 6 -k 'not moe'",
            small="-m vllm -k test_a_mixed_batch_equals_the_solo_runs[vllm-llama]",
        ),
        step("agreement", "benchmarks.agreement", asked, small="--count 2 --eager"),
        step("soak", "benchmarks.soak", "--engine vllm --no-growth", small="--requests 100"),
    ]
    host = step("host", "benchmarks.host", "", small="--cases steered --requests 8 --steps 8")
    ours = "steered claims orthogonalized idle steered-latents"
    later = [
        speed("speed-gemma", "gemma-2-2b", ours, 390),
        speed("speed-llama", "llama-3.1-8b", ours, 470),
        Stage([host], 90),
        speed("baselines-gemma", "gemma-2-2b", "eager edited stock-again", 330),
        # Only two servers of Llama's shape fit in 80 GB.
        speed("eager-llama", "llama-3.1-8b", "eager", 240),
        speed("edited-llama", "llama-3.1-8b", "edited", 240),
    ]
    if rehearsal:  # A few cores take one step at a time, and have no use for the last two.
        steps = [*correctness, *(one for stage in later for one in stage.steps)]
        return [Stage([one], 150) for one in steps]
    # The mixture of experts is apart, since it needs kernels that `offline.py` leaves out.
    last = [
        step("taps", "benchmarks.taps", ""),
        tests("moe", _SERVER_TESTS, real="-k moe", small=""),
    ]
    return [Stage(correctness, 360), *later, *(Stage([one], 120) for one in last)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for results.jsonl, report.md and the logs")
    add("--seconds", type=float, default=7200, help="stop by then, and start nothing that cannot")
    add("--only", nargs="+", default=[], metavar="STEP", help="run just these, even if done")
    add("--questions", type=Path, help="held-out questions (default: the 60 built in)")
    add("--rehearse", action="store_true", help="run on a CPU, at tiny sizes")
    args = parser.parse_args()
    plan = stages(args.questions, rehearsal=args.rehearse)
    steps = {step.name: step for stage in plan for step in stage.steps}
    if unknown := set(args.only) - set(steps):
        parser.error(f"no step is named {min(unknown)}. The steps are {', '.join(steps)}.")
    if args.questions and not args.questions.is_file():
        parser.error(f"there is no file {args.questions}.")

    record = Record(args.folder)
    run(plan, record, args.seconds, args.only)
    due = [name for name, step in steps.items() if record.is_due(step)]
    failed = [
        n for n, result in record.latest().items() if result.status != PASSED and n not in due
    ]
    print(f"Failed: {', '.join(failed) or 'none'}. Still to run: {', '.join(due) or 'none'}.")
    sys.exit(1 if failed else 3 if due else 0)


if __name__ == "__main__":
    main()
