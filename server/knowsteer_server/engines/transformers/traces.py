"""--otlp-traces-endpoint on the embedded engine, with the meaning that it has on vLLM."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


@contextmanager
def exported_to(endpoint: str) -> Iterator[None]:
    provider = TracerProvider()
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf":
        provider.add_span_processor(BatchSpanProcessor(http.OTLPSpanExporter(endpoint)))
    else:
        exporter = grpc.OTLPSpanExporter(endpoint, insecure=True)  # Unless it is https.
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()  # It sends the spans that still wait.
