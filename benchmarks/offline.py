"""Carry vLLM, our dependencies and the default model to a GPU machine that has no network.

That machine needs a Hopper GPU, Python 3.12, torch, numpy and pyarrow. To keep the parts few, vLLM
goes without FlashAttention 2, FlashInfer and its kernels for mixtures of experts.
"""

import argparse
import compileall
import hashlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

import pyarrow

_ROOT = Path(__file__).parents[1]
_TARGET = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_34"]
_FOR_TESTS = ["aiohttp", "httpx2", "hypothesis", "pytest-xdist", "schemathesis"]
# The starts of names. These come with the machine's torch, or serve only what is left out.
_UNWANTED = (
    *("torch", "triton", "nvidia", "cuda", "pynv", "numba", "opencv", "flashinfer", "tilelang"),
    *("quack", "humming", "tokenspeed", "fastsafetensors", "instanttensor", "knowsteer"),
)
_UNUSED_FILES = """
    bin share mistral_common/data plotly/labextension plotly/package_data pycountry/locales
    sentry_sdk wandb/bin vllm/_deepselect* vllm/_flashkda* vllm/_flashmla* vllm/_moe_C*
    vllm/_qutlass* vllm/third_party/deep_gemm vllm/third_party/fmha_sm100/cutlass vllm/vllm-rs
    vllm/vllm_flash_attn/_vllm_fa2_C*
"""


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0].lower()).strip("-")


def _wanted(requirements: Iterable[str], installed: Iterable[str] = ()) -> str:
    there = set(map(_name, installed))
    kept = (r for r in requirements if not _name(r).startswith(_UNWANTED) and _name(r) not in there)
    return "\n".join(kept)


def _gather_packages(site: Path, installed: list[str]) -> None:
    def uv(*arguments: str, given: str = "") -> str:
        command = ["uv", "--quiet", "--no-config", "pip", *arguments, *_TARGET]
        return subprocess.check_output(command, input=given, text=True, cwd=site.parent)

    def requirements() -> list[str]:
        return [r for each in distributions(path=[str(site)]) for r in each.requires or []]

    def install(*arguments: str, given: str = "") -> None:
        uv("install", "--no-deps", f"--target={site}", *arguments, given=given)

    install(str(_ROOT))
    install(*(r.partition(";")[0] for r in requirements() if _name(r) == "vllm"))
    direct = _wanted([*(r for r in requirements() if "extra ==" not in r), *_FOR_TESTS])
    pinned = uv("compile", "--no-annotate", "--no-header", "-", given=direct).splitlines()
    install("-r", "-", given=_wanted(pinned, installed))
    for path in [path for pattern in _UNUSED_FILES.split() for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _gather_model(home: Path) -> None:
    """As a Hugging Face cache, so that the model keeps its name and finds its profile."""
    from huggingface_hub import snapshot_download

    from knowsteer_server.cli import DEFAULT_MODEL

    snapshot = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.safetensors", "*.json"]))
    cached = snapshot.parents[1]
    for folder in (snapshot, cached / "refs"):
        shutil.copytree(folder, home / "hub" / folder.relative_to(cached.parent))


def write_parts(folder: Path, out: Path, part_bytes: int, *, planes: int) -> None:
    """Weights of two bytes compress far better as two planes: all first bytes, then all second."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add(folder, folder.name)
    whole = archive.getvalue()
    packed = pyarrow.Codec("zstd", 9).compress(b"".join(whole[i::planes] for i in range(planes)))
    parts = {}
    for index, start in enumerate(range(0, len(packed), part_bytes)):
        name, part = f"{folder.name}.{index:02}", packed[start : start + part_bytes]
        (out / name).write_bytes(part)
        parts[name] = hashlib.sha256(part).hexdigest()
    listing = {"bytes": len(whole), "planes": planes, "parts": parts}
    (out / f"{folder.name}.json").write_text(json.dumps(listing))


def read_parts(listing_file: Path) -> None:
    """Restore, beside its parts, the folder that `write_parts` was given."""
    listing, out = json.loads(listing_file.read_text()), listing_file.parent
    packed = bytearray()
    for name, digest in listing["parts"].items():
        part = (out / name).read_bytes() if (out / name).exists() else b""
        if hashlib.sha256(part).hexdigest() != digest:
            raise SystemExit(f"{out / name} is missing or damaged. Copy it again.")
        packed += part
    size, planes = listing["bytes"], listing["planes"]
    apart, whole = pyarrow.Codec("zstd").decompress(packed, size, asbytes=True), bytearray(size)
    for i in range(planes):
        whole[i::planes] = apart[i * size // planes : (i + 1) * size // planes]
    # The folder gets its name last, so that one that is there is whole.
    with (
        tarfile.open(fileobj=io.BytesIO(whole)) as tar,
        tempfile.TemporaryDirectory(dir=out) as new,
    ):
        tar.extractall(new, filter="data")
        Path(new, listing_file.stem).rename(out / listing_file.stem)


def _pack(args: argparse.Namespace) -> None:
    installed = re.split(r"[\s,]+", args.installed.read_text())
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _gather_packages(site := Path(scratch, "packages"), installed)
        write_parts(site, args.folder, args.part_mib << 20, planes=1)
        _gather_model(home := Path(scratch, "model"))
        write_parts(home, args.folder, args.part_mib << 20, planes=2)
    print(*sorted(args.folder.iterdir()), sep="\n")


def _unpack(args: argparse.Namespace) -> None:
    folder = args.folder.resolve()
    if not (folder / "packages.json").exists():
        raise SystemExit(f"{folder} has no packages.json. Copy it with the parts.")
    for name in ("packages", "model"):
        if (folder / f"{name}.json").exists() and not (folder / name).exists():
            read_parts(folder / f"{name}.json")
            # Otherwise each of many servers would compile vLLM's source as it starts.
            compileall.compile_dir(folder / name, quiet=2, workers=0)
    sources = [_ROOT / name for name in ("steering", "server", "clients")]
    settings = {
        "PYTHONPATH": ":".join(map(str, [_ROOT, *sources, folder / "packages"])),
        "HF_HOME": str(folder / "model"),
        "HF_HUB_OFFLINE": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in settings.items()]
    (folder / "env.sh").write_text("".join(lines))
    print(f"Now run: . {shlex.quote(str(folder / 'env.sh'))}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    commands = parser.add_subparsers(required=True)
    pack = commands.add_parser("pack", help="on a machine with a network and uv")
    pack.add_argument("installed", type=Path, help="the other machine's `pip freeze`, or its names")
    pack.add_argument("folder", type=Path)
    pack.add_argument("--part-mib", type=int, default=55, help="the size of each part")
    pack.set_defaults(run=_pack)
    unpack = commands.add_parser("unpack", help="on the GPU machine, in a copy of the repository")
    unpack.add_argument("folder", type=Path)
    unpack.set_defaults(run=_unpack)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
