"""The host time that our code adds to each step of vLLM's worker and scheduler.

vLLM runs in this process, on a narrow model. Our methods are timed, less the stock methods that
they wrap. That leaves out the arithmetic of the taps and of the entropy, which is a GPU's work.
"""

import argparse
import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import msgspec
import numpy as np
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.core.sched.scheduler import Scheduler

from benchmarks import models
from benchmarks.cases import CASES
from benchmarks.waves import Body
from knowsteer.artifacts.catalog import Catalog, open_catalog
from knowsteer.scoring import sensors
from knowsteer.scoring.scores import scorer_for
from knowsteer.steering.plan import resolve
from knowsteer.steering.program import lower
from knowsteer.steering.prompt import Layout
from knowsteer_common.spec import Item
from knowsteer_server.engines.vllm import scheduler, worker
from knowsteer_server.engines.vllm.roster import Roster
from knowsteer_server.engines.vllm.wire import KEY, Bundle, Ticket

_PROMPT_TOKENS, _OUTPUT_TOKENS, _BLOCK = 8, 128, 32
_PARTS = ("before the pass", "after the pass", "rows", "scheduler", "encoding")
_STOCK = "vLLM's own scheduler"  # For scale.
_spent = Counter[str]()  # Nanoseconds of the thread's time, in the present step.


def _timed(function: Callable[..., Any], part: str, sign: int = 1) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time_ns()
        result = function(*args, **kwargs)
        _spent[part] += sign * (time.thread_time_ns() - start)
        return result

    return timed


def _add_timers() -> None:
    ours: Any = worker.Worker
    roster: Any = Roster
    stock, update = ours.__base__, scheduler._Scheduler.update_from_output

    def update_and_encode(*args: Any) -> Any:
        clients = _timed(update, "scheduler")(*args)
        fields = [each.ec_transfer_params for c in clients.values() for each in c.outputs]
        _timed(msgspec.msgpack.encode, "encoding")([*filter(None, fields)])
        return clients

    roster.begin = _timed(roster.begin, "before the pass")
    ours._read = _timed(ours._read, "after the pass")
    ours._note_chosen = _timed(ours._note_chosen, "after the pass")
    for name in ("chances_of", "entropy"):
        setattr(sensors, name, _timed(getattr(sensors, name), "after the pass", -1))
    worker._with_rows = _timed(worker._with_rows, "rows")
    ours.execute_model = _timed(ours.execute_model, "before the pass")
    stock.execute_model = _timed(stock.execute_model, "before the pass", -1)
    scheduler._Scheduler.update_from_output = update_and_encode  # type: ignore[method-assign, assignment]
    stock_update = _timed(Scheduler.update_from_output, _STOCK)
    Scheduler.update_from_output = _timed(stock_update, "scheduler", -1)
    Scheduler.schedule = _timed(Scheduler.schedule, _STOCK)


def _ticket(fields: Body, catalog: Catalog) -> Ticket:
    items, last = [Item(**item) for item in fields["steering"]], _PROMPT_TOKENS - 1
    programs = lower(resolve(items, catalog, Layout(_PROMPT_TOKENS, last)), catalog.shape)
    scores = fields.get("scores")
    wanted = tuple(scores) if isinstance(scores, list) else None
    scorer = scorer_for(wanted, catalog, False, bool(fields.get("claims")))
    return Ticket.issue(programs, scorer.reading(last) if scores else None)


def _steps(
    engine: Any, catalog: Catalog, case: str, live: int, *, turnover: bool
) -> Generator[Counter[str]]:
    """Keep `live` requests running. With turnover their ends are spread evenly over the steps."""
    rng, numbers, running = np.random.default_rng(0), count(), set[str]()

    def add(n_tokens: int) -> None:
        fields = CASES[case].fields(number := next(numbers), catalog.shape.n_layers)
        extra = {KEY: _ticket(fields, catalog)}
        params = SamplingParams(
            temperature=0, max_tokens=n_tokens, ignore_eos=True, extra_args=extra
        )
        prompt = tokens_input(rng.integers(5, 1000, _PROMPT_TOKENS).tolist())
        engine.add_request(str(number), prompt, params)
        running.add(str(number))

    for index in range(live):
        add(1 + index * _OUTPUT_TOKENS // live if turnover else _OUTPUT_TOKENS)
    try:
        while True:
            _spent.clear()
            outputs = engine.step()
            yield _spent.copy()
            for output in outputs:
                if output.finished:
                    running.remove(output.request_id)
                    add(_OUTPUT_TOKENS)
    finally:
        engine.abort_request([*running])


def _engine(model: models.Model, live: int) -> Any:
    logging.getLogger("vllm").setLevel(logging.ERROR)  # It logs to standard output.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    length = _PROMPT_TOKENS + _OUTPUT_TOKENS + _BLOCK
    arguments = EngineArgs(
        model=str(model.folder),
        load_format="dummy",
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        distributed_executor_backend="uni",
        block_size=_BLOCK,
        max_model_len=length,
        max_num_seqs=live,
        max_num_batched_tokens=max(length, live * _PROMPT_TOKENS),
        kv_cache_memory_bytes=model.cache_bytes((live + 8) * length, 2),
        gpu_memory_utilization=0.05,
        worker_cls=f"{worker.__name__}.Worker",
        scheduler_cls=f"{scheduler.__name__}.EitherScheduler",
    )
    return LLMEngine.from_engine_args(arguments)


def _cells(steps: list[Counter[str]]) -> list[str]:
    """The median and quartiles of our total, then each part's median."""
    low, middle, high = quantiles((step.total() - step[_STOCK]) / 1000 for step in steps)
    parts = (median(step[part] for step in steps) / 1000 for part in (*_PARTS, _STOCK))
    return [f"{middle:,.0f} ({low:,.0f} to {high:,.0f})", *(f"{part:,.0f}" for part in parts)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    steered = [name for name, case in CASES.items() if case.fields(0, 1)]
    parser.add_argument("--cases", nargs="+", choices=steered, default=steered)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=60, help=f"at most {_OUTPUT_TOKENS - 8}")
    args = parser.parse_args()

    columns = ["Case", "Turnover", "Microseconds a step", *_PARTS, _STOCK]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    with tempfile.TemporaryDirectory(prefix="knowsteer-benchmark-") as name:
        model = models.write("narrow", folder := Path(name))
        catalog = open_catalog(name, model.config, folder / "profile", {})
        Bundle(catalog, [], False).publish(folder / "bundle")
        _add_timers()
        engine = _engine(model, args.requests)
        for case in args.cases:
            for turnover in (False, True):
                steps = _steps(engine, catalog, case, args.requests, turnover=turnover)
                _, _, _, _, *timed = (next(steps) for _ in range(4 + args.steps))
                steps.close()
                cells = [case, "yes" if turnover else "no", *_cells(timed)]
                lines.append(f"| {' | '.join(cells)} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
