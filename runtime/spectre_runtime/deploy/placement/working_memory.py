"""An estimate of what a GPU server needs beyond its weights and KV.

It is SGLang 0.5.23's own reserve for a plain server, and what speculation allocates on top.
"""

from spectre_runtime.deploy.models.heads import HeadCheckpoint
from spectre_runtime.deploy.placement.footprint import Footprint
from spectre_runtime.deploy.placement.node import Gpu
from spectre_runtime.deploy.placement.server_options import ServerOptions
from spectre_runtime.deploy.units import GIB, MIB
from spectre_runtime.widths import graph_batches

CUDA_CONTEXT_BYTES = GIB // 2  # of each process. SGLang counts free memory once it has its context.
BURST_GRAPH_BYTES = GIB // 4  # a drafter's graphs for bursts of draft steps

# The terms of SGLang's reserve.
_METADATA = 512 * MIB
_PER_CHUNK_TOKEN = 1.5 * MIB
_LEAST_CHUNK = 2048  # tokens that it counts for a smaller chunk
_PER_RANK = 128 * MIB
_PER_GRAPH_REQUEST = 2 * MIB  # for each request in the largest decode graph
_PER_GRAPH = 8 * MIB  # outside the pool of activations that all graphs share
_LEAST_GRAPH = 2 * MIB  # of a pass through a few layers
_LATENT_PREFILL_GRAPHS = 1536 * MIB
_DEEPEP_BUFFERS = 2 * GIB
_VISION_SHARE = 0.05
_LEAST_VISION = 1536 * MIB
_IMAGES_OFF_BY_DEFAULT = ("gemma3", "llama4")
_LARGE_GPU, _LARGE_GPU_RESERVE = 60 * GIB, 10 * GIB

_REQUEST_ROWS = 2048  # of SGLang's table from request and position to KV slot
_FLASHINFER_WORKSPACE = 512 * MIB  # for Qwen, and less for other families. All widths share it.
_FLASHINFER_WRAPPER = 8 * MIB  # one for each graph, and three for eager passes
_TRITON_KV_SPLITS = 8
_LAYER_VECTORS = 32  # of the hidden size, that one token holds at the widest point of a layer


def least_reserve(gpu: Gpu) -> int:
    """SGLang's floor, which placement applies once to a GPU, however many servers share it."""
    return _LARGE_GPU_RESERVE if gpu.total > _LARGE_GPU else 0


def reserve(
    model: Footprint, gpu: Gpu, tp: int, options: ServerOptions, by_shape: bool = False
) -> float:
    """Bytes on each rank. `by_shape`: size activations by the model, not by SGLang's one figure."""
    shape = model.architecture
    per_token = _PER_CHUNK_TOKEN
    if by_shape or options.tight:  # a prompt's logprobs take a row of float32 logits for each token
        per_token = min(per_token, 4 * shape.vocabulary + 2 * _LAYER_VECTORS * shape.hidden / tp)
    parts = [
        _metadata(model, options),
        (options.chunk if options.tight else max(options.chunk, _LEAST_CHUNK)) * per_token,
        tp * _PER_RANK,
        max(options.graph_batches, default=0) * _PER_GRAPH_REQUEST,
        _prefill_graphs(model, options),
        _verify_widths(model, tp, options) if model.verify_widths else BURST_GRAPH_BYTES,
        _head(model, model.head, tp, options) if model.head else 0,
        _images(model, gpu, by_shape or options.tight),
        _DEEPEP_BUFFERS if model.flags.text("--moe-a2a-backend") == "deepep" else 0,
    ]
    return sum(parts)


def _images(model: Footprint, gpu: Gpu, by_shape: bool) -> float:
    """The vision encoder's activations, and SGLang's buffers for image features."""
    shape, flags = model.architecture, model.flags
    is_off = shape.family in _IMAGES_OFF_BY_DEFAULT and not flags.has("--enable-multimodal")
    if is_off or not shape.has_vision or flags.has("--language-model-only"):
        return 0
    share = _VISION_SHARE * gpu.total
    return min(share, _LEAST_VISION) if by_shape else share


def _metadata(model: Footprint, options: ServerOptions) -> float:
    """SGLang's constant is too small for the request table of a long context."""
    rows = max(model.flags.number("--max-running-requests") or _REQUEST_ROWS, 1)
    workspace = _FLASHINFER_WORKSPACE if options.attention == "flashinfer" else 0
    return max(_METADATA, 4 * rows * model.context + workspace)


def _prefill_graphs(model: Footprint, options: ServerOptions) -> float:
    if not options.prefill_graphs:
        return 0
    if model.architecture.latent_attention:
        return _LATENT_PREFILL_GRAPHS
    # SGLang captures 38 sizes up to 1,024 tokens, then every 256th to 4,096, then every 512th.
    beyond = max(min(options.chunk, 4096) - 1024, 0) // 256 + max(options.chunk - 4096, 0) // 512
    return (38 + beyond) * _PER_GRAPH


def _verify_widths(model: Footprint, tp: int, options: ServerOptions) -> float:
    """Graphs and attention buffers for each width beyond 1, and the logits that all share."""
    total, most_tokens = 0.0, 0
    for width in model.verify_widths:
        batches = graph_batches(width, options.graph_batches) if options.graph_batches else []
        graphs, largest = len(batches), max(batches, default=0)
        most_tokens = max(most_tokens, largest * width)
        if width > 1:
            total += graphs * _PER_GRAPH
            total += _attention_buffers(model, tp, options.attention, graphs, largest, width)
    return total + 4 * most_tokens * model.architecture.vocabulary


def _head(model: Footprint, head: HeadCheckpoint, tp: int, options: ServerOptions) -> float:
    """A backend and graphs to take in each width of pass, and to draft each depth beyond 1.

    The target's passes also keep their hidden states for it, in a prefill and in each graph.
    """
    shape, deepest = model.architecture, min(head.steps, max(model.verify_widths) - 1)
    total, kept_tokens, most_tokens = 0.0, options.chunk, 0
    for width in {*model.verify_widths, deepest + 1}:
        batches = graph_batches(width, options.graph_batches) if options.graph_batches else []
        graphs, largest = len(batches), max(batches, default=0)
        steps = width - 1 if 2 < width <= deepest + 1 else 0
        for passes in filter(None, (1, steps)):
            total += graphs * max(_PER_GRAPH * passes * head.layers / shape.layers, _LEAST_GRAPH)
        total += _attention_buffers(model, tp, options.attention, graphs, largest, width)
        total += steps * _attention_buffers(model, tp, options.attention, graphs, largest, 1)
        kept_tokens += sum(batches) * width
        most_tokens = max(most_tokens, largest * width)
    layers_read = {"EAGLE": 1, "EAGLE3": 3, "STANDALONE": 0}[head.algorithm]
    logits = 4 * most_tokens * (head.model.architecture.draft_vocabulary or shape.vocabulary)
    return total + logits + 2 * kept_tokens * layers_read * shape.hidden


def _attention_buffers(
    model: Footprint, tp: int, attention: str, graphs: int, requests: int, width: int
) -> float:
    """Of one backend, whose largest graph holds this many requests. All span the whole context."""
    tokens = requests * width
    if attention == "flashinfer":  # 32-bit KV indices and a mask
        return (graphs + 3) * _FLASHINFER_WRAPPER + 5 * tokens * model.context
    if attention == "triton":  # 64-bit KV indices, a mask, and partial outputs in float32
        partial = 4 * _TRITON_KV_SPLITS * model.architecture.attention_size / tp
        return tokens * (9 * model.context + partial)
    return 3 * 4 * requests * model.context  # three page tables
