"""The adapter against the source of each vLLM release that it supports. No vLLM is run.

A release's source is the installed vLLM, or a wheel in the folder $KNOWSTEER_VLLM_WHEELS.
"""

import ast
import os
import re
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from knowsteer_server import engines
from support.source import FUNCTIONS, Source, signature_of

ADAPTER = {
    path.name: ast.parse(path.read_bytes())
    for path in sorted(Path(engines.__file__).with_name("vllm").glob("*.py"))
}
INTERNALS = tomllib.loads(Path(__file__).with_name("vllm_internals.toml").read_text())
# `vllm serve`'s own flags that the adapter reads, beside those that it passes on.
FLAGS = [
    "api_key",
    "uvicorn_log_level",
    "disable_uvicorn_access_log",
    "enable_server_load_tracking",
    "sse_keep_alive_interval",
    "default_chat_template_kwargs",
    "tool_parser_plugin",
]
# Flags that are added by hand, attributes of the app's state, and what the launchers look up.
IN_TEXT = {
    "flags": ['"model_tag"', '"--headless"', '"--api-server-count"'],
    "vllm.entrypoints.launchers.api_server.app_state": [
        f"state.{name} = "
        for name in (
            *("engine_client", "vllm_config", "args", "server_load_metrics"),
            *("openai_serving_models", "online_renderer"),
        )
    ],
    "vllm.entrypoints.cli.serve": [
        "vllm.AsyncEngineArgs.from_cli_args(args)",
        " = APIServerProcessManager(",
    ],
    "vllm.v1.utils": [
        "target=target_server_fn or ",
        "args=(listen_address, sock, args, client_config)",
        *('"client_index"', '"api_server_loads"'),
    ],
    "vllm.entrypoints.launchers.launcher": ["app.state.server = server", "peer_loads="],
    "vllm.model_executor.models.utils": ["class PPMissingLayer(torch.nn.Identity)"],
    "vllm.entrypoints.generate.api_router": [
        "state.openai_serving_chat = ",
        "state.openai_serving_completion = ",
    ],
}


def constant(file, name):
    (value,) = (n.value for n in ADAPTER[file].body if ast.unparse(n).startswith(f"{name} ="))
    return eval(ast.unparse(value))


LAUNCHERS = constant("versions.py", "LAUNCHERS")
pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module", params=LAUNCHERS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def source(release):
    wheels = os.environ.get("KNOWSTEER_VLLM_WHEELS")
    installed = Path(find_spec("vllm").origin).parent
    if f"'{release}." in (installed / "_version.py").read_text():
        return Source(installed.parent)
    if not wheels:
        pytest.skip(f"$KNOWSTEER_VLLM_WHEELS names no folder with a wheel of vLLM {release}.")
    (wheel,) = Path(wheels).glob(f"vllm-{release}.*.whl")
    return Source(zipfile.Path(wheel))


def imported(tree):
    """Each local name, with all that it can stand for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
            for each in node.names:
                names.setdefault(each.asname or each.name, []).append(f"{node.module}.{each.name}")
    return names


def faults_of(checks):
    faults = []
    for what, check in checks:
        try:
            check()
        except (LookupError, TypeError) as error:
            faults.append(f"{what}: {error}")
    assert checks
    return faults


def bind(found, positional, keywords):
    if isinstance(found.node, FUNCTIONS):
        signature_of(found.node).bind(*positional, **dict.fromkeys(keywords))


def test_all_that_is_imported_exists_and_takes_our_arguments(source, release):
    flags, startup = LAUNCHERS[release]
    source.find(f"{startup}.cli_env_setup")
    checks = []
    for file, tree in ADAPTER.items():
        names = imported(tree) | {"cli_args": [flags]}
        names.pop("current_platform", None)  # It is made on first use, and its class is listed.
        calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            head, dot, rest = ast.unparse(node).partition(".")
            for origin in names.get(head, []) if re.fullmatch(r"\w*", rest) else []:

                def check(dotted=origin + dot + rest, call=calls.get(node)):  # noqa: B008
                    found = source.find(dotted)
                    if call:
                        bind(found, call.args, [each.arg for each in call.keywords if each.arg])

                checks.append((f"{file}:{node.lineno}", check))
    assert faults_of(checks) == []


def test_our_subclasses_take_what_the_methods_that_they_override_do(source):
    checks, missing = [], []
    for tree in ADAPTER.values():
        names = imported(tree)
        for ours in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            methods = {node.name: node for node in ours.body if isinstance(node, FUNCTIONS)}
            for base in (each for b in ours.bases for each in names.get(ast.unparse(b), [])):
                missing += [
                    f"{ours.name}.{node.name}"
                    for node in source.find(base).node.body
                    if "abstractmethod" in map(ast.unparse, getattr(node, "decorator_list", []))
                    and node.name not in methods
                ]
                for name, method in methods.items():
                    if f"super().{name}(" in ast.unparse(ours) and name != "__init__":

                        def check(dotted=f"{base}.{name}", method=method):
                            theirs = signature_of(source.find(dotted).node).parameters.values()
                            positional = [p for p in theirs if p.kind is p.POSITIONAL_OR_KEYWORD]
                            keywords = {p.name: None for p in theirs if p.kind is p.KEYWORD_ONLY}
                            signature_of(method).bind(*positional, **keywords)

                        checks.append((f"{ours.name}.{name}", check))
    assert missing + faults_of(checks) == []


def test_each_listed_member_exists_with_its_parameters(source, release):
    checks = []
    for owner, members in [*INTERNALS["all"].items(), *INTERNALS[release].items()]:
        for name, call in re.findall(r"(\w+)(\(.*?\))?", members):

            def check(dotted=f"vllm.{owner}.{name}", call=call):
                found = source.find(dotted)
                if call:
                    positional = re.findall(r"(\w+)[,)]", call)
                    bind(found, positional, re.findall(r"(\w+)=", call))
                    if (names := [*signature_of(found.node).parameters])[
                        : len(positional)
                    ] != positional:
                        raise TypeError(f"it takes {names}")

            checks.append((f"{owner}.{name}", check))
    assert faults_of(checks) == []


def test_the_flags_and_the_apps_state_are_there(source, release):
    flags = LAUNCHERS[release][0]
    for name in (*FLAGS, *constant("api_server.py", "_HTTP_FLAGS")):
        source.find(f"{flags}.FrontendArgs.{name}")
    for module, parts in IN_TEXT.items():
        text = ast.unparse(source.find(flags if module == "flags" else module).node)
        assert [part for part in parts if part not in text.replace("'", '"')] == []
