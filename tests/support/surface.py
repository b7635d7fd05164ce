"""The public surface as a set of one-line facts, gathered from outside.

Adding to the product adds facts, and breaking a caller takes one away. To record a release, serve
the model that `support.tiny.save("llama", ...)` writes, as `support.setups` does, and run this with
that release installed:

    python tests/support/surface.py URL tests/server/released/VERSION
"""

import argparse
import inspect
import json
import os
import sys
from contextlib import redirect_stderr, suppress
from importlib import import_module
from importlib.metadata import entry_points
from io import StringIO
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict
from unittest.mock import patch

import httpx
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

MESSAGES = [{"role": "user", "content": "Who directed the movie Jaws?"}]
SAMPLING = {"model": "tiny", "temperature": 0, "max_tokens": 4, "ignore_eos": True}
OURS = {
    "entities": ["Jaws", {"message": 0, "start": 17, "end": 22}],
    "steering": [
        {"direction": "unknown", "strength": 0.5},
        {"sae": "jump", "latent": 7, "op": "clamp", "value": 1.0, "at": "generated"},
        {"vector": [1.0] * 64, "op": "ablate", "layers": "all"},
        {"random": 7, "alpha": 1.0, "layers": [0], "at": {"start": 1, "end": 3}},
        {"direction": "spare", "op": "orthogonalize"},
    ],
    "scores": ["known", "unknown", "epistemic", "entropy", "jump/7", "jump/top:2"],
    "prompt_scores": True,
    "guard": {"action": "flag", "max_risk": 0.0},
}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
CHAT = SAMPLING | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
COMPLETION = SAMPLING | {"prompt": MESSAGES[0]["content"], "logprobs": 2}
ABSTAIN = {"guard": {"action": "abstain", "max_risk": 0.0, "message": "No."}}
POSTS = {
    "chat": ("/v1/chat/completions", CHAT | OURS),
    "streamed chat": ("/v1/chat/completions", CHAT | OURS | STREAMED),
    "abstention": ("/v1/chat/completions", CHAT | ABSTAIN),
    "streamed abstention": ("/v1/chat/completions", CHAT | ABSTAIN | STREAMED),
    "preset": ("/v1/chat/completions", SAMPLING | {"model": "tiny:cautious", "messages": MESSAGES}),
    "refused chat": ("/v1/chat/completions", CHAT | {"steering": [{"direction": "nope"}]}),
    "completion": ("/v1/completions", COMPLETION | OURS),
    "streamed completion": ("/v1/completions", COMPLETION | OURS | STREAMED),
    "knowledge": ("/v1/knowledge", {"messages": MESSAGES, "scores": True, "prompt_scores": True}),
    "knowledge batch": ("/v1/knowledge", {"prompt": ["See Jaws"] * 2, "entities": ["Jaws"]}),
}
GETS = ["/", "/health", "/metrics", "/openapi.json", "/v1/models", "/v1/profile"]


def flags():
    """Read from the parsers that the installed command consults."""
    (script,) = entry_points(group="console_scripts", name="knowsteer")
    parsers, parse = [], argparse.ArgumentParser.parse_known_args

    def spy(parser, *args, **kwargs):
        parsers.append(parser)
        return parse(parser, *args, **kwargs)

    # A wrong flag takes the command as far as the embedded engine's parser, and no further.
    line = ["knowsteer", "serve", "--engine=transformers", "--port=0", "--no-such-flag"]
    with (
        patch.object(argparse.ArgumentParser, "parse_known_args", spy),
        patch.object(sys, "argv", line),
        patch.dict(os.environ, clear=True),
        redirect_stderr(StringIO()),
        suppress(SystemExit),
    ):
        script.load()()
    return {fact for parser in parsers for fact in _flags(parser.prog, parser)}


def _flags(command, parser):
    required, place = [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from _flags(f"{command} {name}", subcommand)
            continue
        place += not action.option_strings
        for name in action.option_strings or [f"ARGUMENT{place}"]:
            if name in ("-h", "--help"):
                continue
            flag = f"{command} {name}"
            required += [name] * action.required
            yield f"{flag} takes {1 if action.nargs is None else action.nargs}"
            yield from (f"{flag} may be {choice}" for choice in action.choices or ())
            if isinstance(action, argparse._AppendAction):
                yield f"{flag} repeats"
            if action.nargs == "?" and action.option_strings:
                yield f"{flag} alone means {action.const}"
            if action.nargs != 0 and action.default not in (None, [], ()):
                yield f"{flag} defaults to {str(action.default).removesuffix('.0')}"
    yield f"{command} requires {sorted(required)}"


def names():
    facts = set()
    for package in map(import_module, ("knowsteer", "knowsteer_client")):
        for name in package.__all__:
            facts |= set(_name(f"{package.__name__}.{name}", getattr(package, name)))
    return facts


def _name(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from _signature(name, thing)
        return
    if issubclass(thing, Exception):
        error = import_module("knowsteer").KnowsteerError
        yield f"{name} is a KnowsteerError: {issubclass(thing, error)}"
    if issubclass(thing, BaseModel):
        yield f"{name} is a pydantic model"
        yield from (f"{name}.{field}" for field in thing.model_fields)
    for member, function in inspect.getmembers(thing, inspect.isfunction):
        is_public = member.startswith("__") or not member.startswith("_")
        if is_public and function.__module__.startswith("knowsteer"):
            yield from _signature(f"{name}.{member}", function)


def _signature(name, function):
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    yield f"{name} is {'async' if any(kind(function) for kind in kinds) else 'sync'}"
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:  # Its keys are those of an Unpack[TypedDict].
            for options in filter(is_typeddict, get_args(get_type_hints(function)[each.name])):
                yield from (f"{name} takes {key}=" for key in get_type_hints(options))
        elif each.kind is not each.VAR_POSITIONAL and each.name != "self":
            yield f"{name} takes {each.name}="
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{name} takes {each.name} in place {place}"
            if each.default is each.empty:
                required.append(each.name)
            else:
                yield f"{name}: {each.name} defaults to {each.default!r}"
    yield f"{name} requires {required}"


def requests(url):
    """The routes and fields that the server's OpenAPI document names."""
    document = httpx.get(f"{url}/openapi.json").json()
    facts = set()
    for path, methods in document["paths"].items():
        methods.pop("parameters", None)  # Those that all its methods share.
        for method, operation in methods.items():
            facts.add(route := f"{method.upper()} {path}")
            for content in operation.get("requestBody", {}).get("content", {}).values():
                facts |= set(_fields(f"{route} ", content["schema"], document))
    return facts


def _fields(where, schema, document):
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _fields(where, option, document)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{where} may be {value}"
    if "items" in schema:
        yield from _fields(f"{where}[]", schema["items"], document)
    for name, field in schema.get("properties", {}).items():
        yield f"{where}.{name}"
        yield from _fields(f"{where}.{name}", field, document)


def responses(url):
    """What comes back from requests that use every field. The metrics then have every series."""
    facts = set()
    with httpx.Client(base_url=url, timeout=120) as http:
        answers = {name: http.post(path, json=body) for name, (path, body) in POSTS.items()}
        answers |= {path: http.get(path) for path in GETS}
    for name, answer in answers.items():
        facts.add(f"{name} gives {answer.status_code}")
        media_type = answer.headers.get("content-type", "").partition(";")[0]
        if media_type == "text/event-stream":
            events = [line[6:] for line in answer.text.split("\n") if line.startswith("data: ")]
            *chunks, last = events
            facts.add(f"{name} ends with {last}")
            facts |= {f"{name} begins with .{key}" for key in json.loads(chunks[0])}
            for chunk in chunks:
                facts |= set(_values(f"{name} ", json.loads(chunk)))
        elif media_type == "application/json" and name not in ("/openapi.json", "/health"):
            facts |= set(_values(f"{name} ", answer.json()))
    for family in text_string_to_metric_families(answers["/metrics"].text):
        for sample in family.samples:
            if sample.name.startswith("knowsteer_") and not sample.name.endswith("_created"):
                facts.add(f"{sample.name}{sorted(sample.labels)} is a {family.type}")
    return facts


def _values(where, value):
    if isinstance(value, list):
        for item in value:
            yield from _values(f"{where}[]", item)
    elif isinstance(value, dict) and where.endswith("top_logprobs[]") and "token" not in value:
        yield f"{where} maps tokens"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{where}.{key}"
            yield from _values(f"{where}.{key}", item)
    elif value is not None:
        yield f"{where} is a {({str: 'string', bool: 'boolean'}).get(type(value), 'number')}"


if __name__ == "__main__":
    url, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir()
    found = {
        "flags": flags(),
        "names": names(),
        "requests": requests(url),
        "responses": responses(url),
    }
    for kind, facts in found.items():
        (folder / f"{kind}.txt").write_text("\n".join(sorted(facts)) + "\n", "utf-8")
