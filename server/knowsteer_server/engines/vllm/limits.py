"""What vLLM can do that would make steering or scores wrong. It is refused."""

import os
from typing import Any

from knowsteer.models.families import FAMILIES
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_server.generation.guard_settings import CLAIMS, score_of
from knowsteer_server.service import Service

_LOAD_WEIGHTS = ("reload_weights", "reset_weights", "start_weight_update", "update_weights")


def check_flags(args: Any) -> None:
    _refuse(
        {
            "a second MODEL (MODEL goes before vLLM's flags)": args.model_tag,
            "--worker-cls": args.worker_cls != "auto",
            "--scheduler-cls": args.scheduler_cls,
            "--data-parallel-multi-port-external-lb": args.data_parallel_multi_port_external_lb,
            "--api-server-count with --headless": args.headless and args.api_server_count,
            "--api-server-count below 1": args.api_server_count is not None
            and args.api_server_count < 1
            and not args.headless,
            "$VLLM_USE_RUST_FRONTEND": os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0",
            "--skip-tokenizer-init": args.skip_tokenizer_init,
            "--grpc": getattr(args, "grpc", False),
        }
    )


def check_config(config: Any, service: Service) -> None:
    model, parallel = config.model_config, config.parallel_config
    drafts, edits_weights = config.speculative_config, bool(service.edits)
    judges = service.guard and score_of(service.guard) in (CLAIMS, "entropy")
    method = drafts and drafts.method
    _refuse(
        {
            f"speculative decoding by {method}, but only by ngram": drafts and method != "ngram",
            # A step is then laid out before its positions are known, and steering goes by them.
            "speculative decoding with async scheduling (give --no-async-scheduling)": drafts
            and config.scheduler_config.async_scheduling,
            "adaptive verification of drafts": drafts and drafts.enable_adaptive_verification,
            # An earlier stage does not know which drafts were accepted.
            "speculative decoding with pipeline parallelism": drafts
            and parallel.pipeline_parallel_size > 1,
            "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
            "expert, tensor and data parallelism together": parallel.use_sequence_parallel_moe,
            "dual-batch overlap": parallel.use_ubatching,
            "Ray (join machines with --nnodes)": "ray"
            in (parallel.distributed_executor_backend, parallel.data_parallel_backend),
            "an external launcher": parallel.distributed_executor_backend == "external_launcher",
            "a KV connector or KV offloading": config.kv_transfer_config,
            "an encoder-cache connector": config.ec_transfer_config,
            "--enable-prompt-embeds": model.enable_prompt_embeds,
            "LoRA on this family of models": config.lora_config
            and model.hf_text_config.model_type not in FAMILIES,
            "LoRA with a guard that needs the entropy (give --guard-on prompt)": judges
            and config.lora_config,
            "a pooling runner": model.runner_type != "generate",
            "--orthogonalize on quantized weights": edits_weights and model.quantization,
            "--orthogonalize with LoRA, whose adapters would still write along the direction "
            "(orthogonalize in each request)": edits_weights and config.lora_config,
            "a Gemma 2 with an untied output head, which vLLM ties again (serve the original "
            "with --orthogonalize)": model.hf_config.model_type == "gemma2"
            and not model.hf_config.tie_word_embeddings,
        }
    )


def keep_edited_weights(client: Any) -> None:
    """Weights that were loaded again would lack the edit that every receipt promises."""
    call, sleep = client.collective_rpc, client.sleep
    cause = "The weights were edited by --orthogonalize, so restart the server to replace them."

    async def checked_call(method: str, *args: Any, **kwargs: Any) -> Any:
        if method in _LOAD_WEIGHTS:
            raise RequestError(None, cause)
        return await call(method, *args, **kwargs)

    async def checked_sleep(level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level > 1:  # It throws the weights away.
            raise RequestError("level", cause)
        return await sleep(level, *args, **kwargs)

    client.collective_rpc, client.sleep = checked_call, checked_sleep


def _refuse(settings: dict[str, Any]) -> None:
    for name, used in settings.items():
        if used:
            raise KnowsteerError(f"The vLLM engine does not support {name}.")
