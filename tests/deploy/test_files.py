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


@needs("promtool")
def test_the_alerts_fire_on_failures_and_not_on_health(tmp_path):
    checked = run("promtool", "check", "config", DEPLOY / "prometheus.yaml")
    assert checked.returncode == 0, checked.stderr
    series = {("a", 200): 100, ("a", 500): 5, ("b", 200): 100, ("b", 400): 50}
    guards = {
        'guard_total{triggered="true"}': 0,
        'answer_guard_total{outcome="passed"}': 1,
        'answer_guard_total{outcome="abstained"}': 9,
    }
    case = {
        "input_series": [
            {
                "series": f'knowsteer_requests_total{{instance="{i}",status="{s}"}}',
                "values": f"0+{n}x20",
            }
            for (i, s), n in series.items()
        ]
        + [{"series": f"knowsteer_{name}", "values": f"0+{n}x40"} for name, n in guards.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
                "eval_time": "15m",
                "exp_samples": [
                    {"labels": '{alertname="KnowsteerErrors",instance="a"}', "value": 1}
                ],
            },
            {
                "expr": 'count(ALERTS{alertstate="firing",alertname="KnowsteerGuardFiresOften"})',
                "eval_time": "40m",
                "exp_samples": [{"labels": "{}", "value": 1}],
            },
        ],
    }
    tests = {"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case | {"interval": "1m"}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(tests))
    result = run("promtool", "test", "rules", tmp_path / "test.yaml")
    assert result.returncode == 0, result.stderr
