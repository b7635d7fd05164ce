import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import knowsteer
from knowsteer_server import cli


def test_the_schema_the_client_and_the_command_load_no_torch():
    code = (
        "import sys, knowsteer, knowsteer_common.spec, knowsteer_server.cli;"
        "import knowsteer_client.evaluation.command, knowsteer_common.curves;"
        "print(sorted({'torch', 'transformers', 'sae_lens', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
def test_serving_loads_neither_sae_lens_nor_vllm():
    code = (
        "import sys, knowsteer_server.engines.transformers.app;"
        "print(sorted({'sae_lens', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_public_python_surface():
    assert knowsteer.__all__ == ["KnowsteerError", "steer"]


@pytest.mark.parametrize(
    ("line", "model", "flags"),
    [
        ("serve", cli.DEFAULT_MODEL, []),
        ("serve --max-model-len 64", cli.DEFAULT_MODEL, ["--max-model-len", "64"]),
        ("serve m --max-model-len 64 --port 1", "m", ["--max-model-len", "64"]),
        ("serve --engine vllm m -tp 2", "m", ["-tp", "2"]),
    ],
)
def test_the_model_is_told_from_the_engines_flags(line, model, flags):
    args = cli._parse(line.split())
    assert (args.model, args.engine_flags, args.host) == (model, flags, "127.0.0.1")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--tensor-parallel-size=2", "need --engine vllm"),
        ("--profile=nope", "neither a folder nor bundled"),
        ("--orthogonalize=unknown", "knowsteer calibrate"),
        ("--as-published", "--orthogonalize"),
        ("--sae=a/b=c", "Name an SAE"),
        ("--api-key=", "key is empty"),
        ("--max-model-len=9999", "at most 320"),
    ],
)
def test_a_bad_start_gives_one_line(folder_of, flag, words):
    with pytest.raises(SystemExit, match=words) as caught:
        cli.main(["serve", str(folder_of("llama")), "--engine=transformers", "--port=0", flag])
    assert "\n" not in str(caught.value)


ENGINES = pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
)


def test_a_busy_port_is_named_before_an_engine_is_chosen():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SystemExit, match="another --port"),
    ):
        cli.main(["serve", "--engine=vllm", f"--port={taken.getsockname()[1]}"])


@ENGINES
@pytest.mark.slow
def test_a_gated_model_gives_its_cause_and_fix(engine, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "knowsteer_server", "serve", "a/b", f"--engine={engine}"]
        result = subprocess.run([*command, "--port=0"], env=os.environ | own, capture_output=True)
        hub.shutdown()
    last = result.stderr.decode().splitlines()[-1]
    assert ("gated repo" in last, "hf auth login" in last) == (True, True)
    assert b"Traceback" not in result.stderr


def test_an_unsupported_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(SystemExit, match="'mamba' are not supported"):
        cli.main(["orthogonalize", str(tmp_path), "--direction=a", f"--out={tmp_path / 'out'}"])
