"""/metrics, and the dashboard's and alerts' queries in a real Prometheus."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from benchmarks.processes import free_port
from support.served import QUESTION, push
from support.servers import eventually
from support.setups import served_by

CHAT, DEPLOY = "/v1/chat/completions", Path(__file__).parents[2] / "deploy"
both = served_by("llama", engines=["transformers", "vllm", "gpu"])


@both
def test_each_thing_is_counted_once(served):
    wanted = {
        f'knowsteer_requests_total{{route="{CHAT}",status="200"}}': 3,
        f'knowsteer_requests_total{{route="{CHAT}",status="400"}}': 1,
        f'knowsteer_request_seconds_count{{route="{CHAT}"}}': 3,
        'knowsteer_first_byte_seconds_count{route="/v1/knowledge"}': 1,
        'knowsteer_steering_total{direction="unknown",op="add"}': 2,
        'knowsteer_steering_total{direction="random",op="add"}': 1,
        'knowsteer_guard_total{action="steer",triggered="true"}': 1,
        'knowsteer_guard_total{action="flag",triggered="false"}': 1,
        'knowsteer_score_count{score="risk"}': 3,
        'knowsteer_score_count{score="known"}': 2,
        'knowsteer_score_count{score="epistemic"}': 6,
    }
    eventually(lambda: not served.metric("knowsteer_in_flight"))
    before = {name: served.metric(name) for name in wanted}
    served.chat(model="tiny:cautious", extra={"steering": push(1)})
    served.chat(extra={"guard": {"on": "prompt", "action": "steer", "max_risk": 0}})
    flagged = {
        "guard": {"on": "prompt", "action": "flag", "max_risk": 1},
        "scores": True,
        "ignore_eos": True,
    }
    list(served.chat(stream=True, extra=flagged))
    served.post("/v1/knowledge", messages=QUESTION, entities=["movie", "Jaws"])
    served.post(CHAT, messages=QUESTION, steering=[{"direction": "xyzzy"}])
    served.post("/xyzzy")
    eventually(lambda: not served.metric("knowsteer_in_flight"))
    assert {name: served.metric(name) - before[name] for name in wanted} == wanted
    assert "xyzzy" not in served.metrics()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
@both
@pytest.mark.slow
def test_prometheus_finds_every_metric_that_a_query_names(served, tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
    config["scrape_configs"][0]["static_configs"] = [{"targets": [served.url.partition("//")[2]]}]
    config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(DEPLOY / "alerts.yaml")]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    queries += [rule["expr"] for rule in group["rules"]]
    served.post("/v1/knowledge", messages=QUESTION)
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=config.yaml", f"--web.listen-address={address}"]
    command.append("--storage.tsdb.path=data")  # Debian's default holds earlier runs' samples.

    def query(text):
        return httpx.get(f"http://{address}/api/v1/query", params={"query": text})

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            eventually(lambda: '"value"' in query("up == 1").text)
            for text in queries:
                assert query(text.replace("$__rate_interval", "1m")).status_code == 200, text
                # Without its label lists, ranges and functions, a query's words are its metrics.
                bare = re.sub(r"by \(.*?\)|{.*?}|\[.*?\]|offset \w+|\w+(?=\()|\bsum\b", "", text)
                names = re.findall(r"[a-z][\w:]+", bare)
                assert names
                for name in names:
                    if served.engine == "vllm" or not name.startswith("vllm:"):
                        # One scrape that a busy machine delays would mark the series stale.
                        assert query(f"{name}[10m]").json()["data"]["result"], name
        finally:
            prometheus.kill()
