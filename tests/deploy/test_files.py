"""deploy/, through the real tools that need no Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from knowsteer_server import cli
from knowsteer_server.config import DRAIN

DEPLOY = Path(__file__).parents[2] / "deploy"


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@needs("docker-compose")
@pytest.mark.parametrize("more", [[], ["-f", DEPLOY / "compose.gpu.yaml"]], ids=["cpu", "gpu"])
def test_compose_is_valid_and_names_files_that_exist(more):
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", *more, "config"]
    result = run(*command, KNOWSTEER_API_KEY="a", GRAFANA_PASSWORD="b")
    assert result.returncode == 0, result.stderr
    assert f"{'gpu' if more else 'cpu'}.Dockerfile" in result.stdout
    mounted = re.findall(rf"{re.escape(str(DEPLOY))}[\w./]+", result.stdout)
    assert len(mounted) >= 5
    assert all(Path(path).is_file() for path in mounted)
    assert "API key" in run(*command, KNOWSTEER_API_KEY="", GRAFANA_PASSWORD="b").stderr


def test_the_manifests_are_valid_and_leave_time_to_drain():
    validator, path = Path(sys.executable).with_name("kubernetes-validate"), "kubernetes.yaml"
    result = run(validator, "--strict", DEPLOY / path)
    assert (result.returncode, result.stdout.count("passed for")) == (0, 3), result.stdout
    pod = next(yaml.safe_load_all((DEPLOY / path).read_text()))["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > DRAIN + 10


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_an_image_is_not_root_and_takes_a_model_and_flags(kind):
    text = (DEPLOY / f"{kind}.Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["10001"]
    _, *entry = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    args = cli._parse([*entry, "a/model", "--max-model-len=64"])
    assert (args.model, args.host, args.engine_flags) == (
        "a/model",
        "0.0.0.0",
        ["--max-model-len=64"],
    )


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_an_image_needs_a_key_unless_it_is_told_otherwise(kind, monkeypatch):
    monkeypatch.delenv("KNOWSTEER_API_KEY", raising=False)
    text = (DEPLOY / f"{kind}.Dockerfile").read_text()
    _, *entry = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    with pytest.raises(SystemExit, match="Set KNOWSTEER_API_KEY"):
        cli.main(entry)
    for flag in ("--auth=optional", "--api-key=a"):
        with pytest.raises(SystemExit, match="Cannot listen"):  # The next step of a start.
            cli.main([*entry, flag, "--port=-1"])


def guarded(**outcomes):
    counts = {f'answer_guard_total{{outcome="{name}"}}': n for name, n in outcomes.items()}
    return counts | {'guard_total{triggered="true"}': 0}


def answered(**statuses):
    return {f'requests_total{{status="{name[1:]}"}}': n for name, n in statuses.items()}


@needs("promtool")
def test_prometheus_takes_its_config():
    checked = run("promtool", "check", "config", DEPLOY / "prometheus.yaml")
    assert checked.returncode == 0, checked.stderr


@needs("promtool")
@pytest.mark.parametrize(
    ("rates", "alerts"),
    [
        (answered(_200=100, _500=5), ["Errors"]),
        (answered(_200=100, _400=50) | guarded(passed=4, not_judged=5, flagged=1), []),
        (guarded(passed=1, abstained=9), ["GuardFiresOften"]),
        (guarded(passed=1, not_judged=9, flagged=0), ["GuardJudgesLittle"]),
        ({"verdict_log_lost_lines_total": 1}, ["VerdictLogLosesLines"]),
    ],
)
def test_the_alerts_fire_on_failures_and_not_on_health(tmp_path, rates, alerts):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="Knowsteer{a}"}}', "value": 1} for a in alerts],
    }
    series = [{"series": f"knowsteer_{name}", "values": f"0+{n}x40"} for name, n in rates.items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    tests = {"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(tests))
    result = run("promtool", "test", "rules", tmp_path / "test.yaml")
    assert result.returncode == 0, result.stderr
