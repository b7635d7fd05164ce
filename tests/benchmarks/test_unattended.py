"""The unattended run for a GPU, and the parts that carry it to a machine with no network."""

import random
import sys

import psutil
import pytest

from benchmarks import agreement, gpu, offline
from benchmarks.steps import Record, Stage, Step, run


def python(name, code, seconds=0):
    return Stage([Step(name, [sys.executable, "-c", code])], seconds)


def statuses(folder):
    return {name: result.status for name, result in Record(folder).latest().items()}


def test_it_saves_each_result_at_once_and_goes_on_past_a_failure(tmp_path):
    stages = [
        python("first", "print('ratio 0.5')"),
        python("broken", "raise ValueError('the cause')"),
        python("last", f"assert 'the cause' in open({str(tmp_path / 'report.md')!r}).read()"),
    ]
    run(stages, Record(tmp_path), 60)
    assert statuses(tmp_path) == {"first": "passed", "broken": "failed", "last": "passed"}
    assert Record(tmp_path).latest()["first"].output == "ratio 0.5"


def test_a_later_call_runs_only_what_is_left_or_named(tmp_path):
    ran = tmp_path / "ran"
    stages = [
        python(name, f"open({str(ran)!r}, 'a').write({name!r}); exit({name == 'c'})", seconds)
        for name, seconds in {"a": 0, "b": 100, "c": 0}.items()
    ]
    for only, expected in [([], "ac"), ([], "acb"), ([], "acb"), (["c"], "acbc")]:
        run(stages, Record(tmp_path), 60, only)
        assert ran.read_text() == expected


@pytest.mark.slow
def test_a_step_that_hangs_is_cut_off_with_its_servers_and_tried_twice(tmp_path):
    server = "subprocess.Popen(['sleep', '100'], start_new_session=True)"
    stages = [
        python("hangs", f"import subprocess; print((p := {server}).pid); p.wait()"),
        python("next", ""),
    ]
    for _ in range(2):
        run(stages, Record(tmp_path), 2)
        assert statuses(tmp_path) == {"hangs": "cut off"}
        pid = int(Record(tmp_path).latest()["hangs"].output)
        assert not psutil.pid_exists(pid) or not psutil.wait_procs([psutil.Process(pid)], 10)[1]
    run(stages, Record(tmp_path), 60)
    assert statuses(tmp_path) == {"hangs": "cut off", "next": "passed"}


def test_the_rehearsal_runs_the_modules_of_the_real_steps():
    real, small = (
        {s.name: s.command[:3] for stage in gpu.stages(None, rehearsal=flag) for s in stage.steps}
        for flag in (False, True)
    )
    del real["taps"], real["moe"]
    assert small == real


def test_agreement_fails_on_a_score_or_a_refusal_rate_that_moved():
    def failures(text="Paris.", known=0.5):
        def replies(text, known):
            scores = [{"known": value, "unknown": 0.1, "epistemic": 0.2} for value in (None, known)]
            knowledge = {"risk": 0.3, "prompt_scores": scores}
            return [{"choices": [{"message": {"content": text}}], "knowledge": knowledge}] * 10

        checks = agreement.compare(replies(text, known), replies("Paris.", 0.5))
        return [found.split()[:2] for found, good in checks if not good]

    assert failures(known=0.505) == []
    assert failures(known=0.55) == [["known", "differs"]]
    assert failures("I'm sorry, but I don't have any information on that.") == [["10", "refusals"]]


@pytest.mark.parametrize("planes", [1, 2])
def test_parts_restore_a_folder_and_name_one_that_is_damaged(tmp_path, planes):
    (source := tmp_path / "model").mkdir()
    (out := tmp_path / "out").mkdir()
    (source / "weights").write_bytes(data := random.Random(0).randbytes(30_001))
    offline.write_parts(source, out, 8192, planes=planes)

    whole = (out / "model.02").read_bytes()
    (out / "model.02").write_bytes(whole[:-1])
    with pytest.raises(SystemExit, match=r"model\.02 is missing or damaged"):
        offline.read_parts(out / "model.json")
    assert not (out / "model").exists()

    (out / "model.02").write_bytes(whole)
    offline.read_parts(out / "model.json")
    assert (out / "model/weights").read_bytes() == data
