"""Every flag of `vllm serve` that Sluice does not have under that name, from 0.36 and before.

In the lists, `name` is a switch, `name=` takes a value and `name=*` takes several. A lacking flag
written `name=a|b` is accepted with those values, which ask for nothing.
"""

# Keys of --speculative-config that only tune vLLM's drafters.
DRAFT_TUNING = {
    "disable_by_batch_size", "disable_padded_drafter_batch", "draft_tensor_parallel_size",
    "enforce_eager", "max_model_len", "suffix_decoding_max_spec_factor",
    "suffix_decoding_max_tree_depth", "suffix_decoding_min_token_prob",
    "attention_backend", "code_revision", "draft_decode_context_parallel_size", "draft_enable_eplb",
    "draft_lm_head_quantization", "draft_load_config", "draft_sample_method",
    "draft_temperature_scale", "enable_adaptive_verification", "index_share_for_mtp_iteration",
    "kv_cache_dtype", "moe_backend", "num_speculative_tokens_per_batch_size", "parallel_drafting",
    "quantization", "rejection_sample_method", "suffix_decoding_corpus_tokens",
    "use_local_argmax_reduction",
}  # fmt: skip
# The values of its rejection_sample_method that keep the model's distribution.
LOSSLESS_REJECTION = ("standard", "block")
RENAMED = {
    "--num-gpu-blocks-override": "--num-device-blocks",
    "--shutdown-timeout": "--drain-timeout",
    "--kv-offloading-size": "--swap-space",
    "--data-parallel-size": "--replicas",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--override-pooler-config": "--pooler-config",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
}

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-O": "--optimization-level",
}

# What these do depends on their values, or on other flags: see vllm_flags.py.
CONDITIONAL = """download-dir= hf-token= tokenizer-revision= structured-outputs-config=
    kv-transfer-config= enable-expert-parallel data-parallel-size-local= pipeline-parallel-size=
    weight-transfer-config= max-logprobs= task="""

# The flags that change no result, by the reason that their log line gives.
IGNORED = {
    "tool calls are parsed whenever a request has tools": "enable-auto-tool-choice",
    "reasoning is parsed whenever the template has it": "enable-reasoning",
    "prefill is always chunked, by --max-num-batched-tokens": "enable-chunked-prefill",
    "the scheduler always runs ahead": "async-scheduling async-scheduling-depth=",
    "requests run by priority, then by arrival": "scheduling-policy=",
    "--max-waiting bounds the queue": "max-num-queued-reqs= max-num-queued-tokens=",
    "Sluice runs no model's code": "trust-remote-code code-revision= model-impl=",
    "the model's config is read from config.json": "config-format=",
    "the weights must fit on the device": """cpu-offload-gb= cpu-offload-params=* offload-backend=
        offload-group-size= offload-num-in-group= offload-prefetch-step= offload-params=*""",
    "--gpu-memory-utilization or --num-device-blocks sizes the KV pool": "kv-cache-memory-bytes=",
    "grammars always go through llguidance": """guided-decoding-backend=
        guided-decoding-disable-fallback guided-decoding-disable-any-whitespace""",
    "the server can always sleep": """enable-sleep-mode sleep-mode-backend= enable-cumem-allocator
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names=* enable-nccl-comm-suspend""",
    "Sluice's routes and replies need no switch": """enable-prompt-tokens-details enable-scale-out
        enable-tokenizer-info-endpoint enable-offline-docs""",
    "the load is always at /v1/loads, and there is no /load": "enable-server-load-tracking",
    "Sluice has HTTP limits and keep-alives of its own": """h11-max-incomplete-event-size=
        h11-max-header-count= max-tokenize-tokens= sse-keep-alive-interval=""",
    "Sluice has logs, metrics and traces of its own": """disable-log-requests disable-log-stats
        disable-uvicorn-access-log uvicorn-log-level= disable-access-log-for-endpoints= log-level=
        logging-config= log-config-file= max-log-len= enable-log-outputs enable-log-deltas
        log-error-stack aggregate-engine-logging enable-logging-iteration-details use-tqdm-on-load
        show-hidden-metrics-for-version= collect-detailed-traces=* enable-per-request-metrics
        per-request-spec-decode-metrics= kv-cache-metrics kv-cache-metrics-sample=
        custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics jit-monitor-mode=
        jit-monitor-verbose enable-layerwise-nvtx-tracing profiler-config= watchdog-config=
        kv-events-config= ec-events-config= fingerprint-mode= fingerprint-value=""",
    "Sluice reads no local file for a request": "allowed-local-media-path=",
    "Sluice has its own way with images, and reads no video or sound": """media-io-kwargs=
        trust-request-mm-kwargs skip-mm-profiling
        mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device=
        mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-tensor-ipc=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-ipc-gpu-memory-gb=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap
        mm-device-do-normalize interleave-mm-strings video-pruning-rate= video-pruning-method=
        disable-chunked-mm-input disable-mm-preprocessor-cache encoder-cache-size=
        ec-manager-config=""",
    "it only tunes --enable-lora": """max-expert-lora-rank= lora-dtype=
        lora-split-k-reduction= max-cpu-loras= enable-tower-connector-lora fully-sharded-loras
        enable-lora-embedding-modules specialize-active-lora enable-lora-bias
        enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels=
        lora-extra-vocab-size=""",
    "it tunes how vLLM loads weights": """safetensors-load-strategy= ignore-patterns=*
        safetensors-prefetch-num-threads= safetensors-prefetch-block-size= model-share-config=
        model-loader-extra-config= release-weight-page-cache pt-load-map-location=
        shuffle-safetensors-files max-parallel-loading-workers= allow-deprecated-quantization""",
    "it tunes vLLM's kernels and graphs": """compilation-config= optimization-level= kernel-config=
        cudagraph-capture-sizes=* cuda-graph-sizes=* max-cudagraph-capture-size= monokernel
        max-seq-len-to-capture= max-context-len-to-capture= performance-mode= ir-op-priority=
        attention-backend= attention-config= disable-cascade-attn enable-flashinfer-autotune
        moe-backend= linear-backend= sparse-indexer-topk-backend= gdn-prefill-backend=
        kda-prefill-backend= kda-decode-backend= mamba-backend= mamba-ssu-algorithm=
        mamba-prefill-backend= use-replayssm replayssm-buffer-len= use-fp64-gumbel engram-config=
        enable-flash-late-interaction additional-config=""",
    "it tunes vLLM's cache": """prefix-caching-hash-algo= prefix-cache-retention-interval=
        prefix-match-unit= enable-extensible-kv-cache kv-sharing-fast-prefill swa-bounded-replay
        kv-offloading-backend= disable-hybrid-kv-cache-manager use-v2-block-manager
        mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-cache-mode= mamba-block-size=
        enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds=""",
    "it tunes vLLM's scheduler": """max-num-scheduled-tokens= max-num-active-seqs= watermark=
        max-num-inflight-kv-loads= max-async-kv-loads-per-step= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills=
        pp-microbatch-min-tokens= scheduler-reserve-full-isl prefill-schedule-interval=
        enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= stream-interval=
        cache-aware-admission-window= cache-aware-admission-threshold= num-scheduler-steps=
        multi-step-stream-outputs scheduler-delay-factor= preemption-mode= num-lookahead-slots=
        disable-async-output-proc speculative-disable-by-batch-size=
        speculative-draft-tensor-parallel-size=""",
    "it tunes how vLLM's processes share the work": """distributed-executor-backend= worker-use-ray
        master-addr= master-port= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        numa-bind numa-bind-nodes=* numa-bind-cpus=* disable-custom-all-reduce enable-hc-sp
        decode-context-parallel-size= dcp-comm-backend= dcp-q-replicate ray-workers-use-nsight
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-batch-sharded-sampling
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend= dp-sync-interval=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= renderer-num-workers=
        dp-supervisor-probe-failure-threshold= disable-nccl-for-dp-synchronization
        enable-ep-weight-filter all2all-backend= all2all-timeout-seconds= enable-eplb eplb-config=
        num-redundant-experts= eplb-window-size= eplb-step-interval= eplb-log-balancedness
        expert-placement-strategy= enable-dbo ubatch-size= dbo-schedule= enable-shm-tensor-arena
        dbo-decode-token-threshold= dbo-prefill-token-threshold= enable-fault-tolerance
        fault-tolerance-config= disable-frontend-multiprocessing tokenizer-pool-size=
        tokenizer-pool-type= endpoint-plugin-stop-timeout= fail-on-environ-validation""",
}

ONE_MACHINE = "A replica runs on --tensor-parallel-size cards of one machine; see docs/scaling.md."
ONLY_FP8 = "There is --quantization fp8, and checkpoints in FP8 or 4 bits need no flag."

# The flags that would change results, or what the server offers, by what to do instead.
LACKING = {
    "Merge the adapter into the model's weights.": """default-mm-loras=
        enable-prompt-adapter prompt-adapters=*""",
    "Every module of an adapter applies. Save it with only those that you want.": """
        lora-target-modules=*""",
    ONE_MACHINE: """prefill-context-parallel-size=1 nnodes=1 node-rank=0
        headless data-parallel-rank= data-parallel-start-rank=0 data-parallel-hybrid-lb
        data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep
        elastic-ep-max-dp-size=""",
    ONLY_FP8: "quantization-config=",
    "--kv-cache-dtype fp8 holds for every layer, with the checkpoint's own scales.": """
        kv-cache-dtype-skip-layers=* calculate-kv-scales quantization-param-path=""",
    "Sluice serves decoders whole, to generate, embed or classify.": """enable-mm-embeds
        mm-encoder-only mm-tensor-refs-config= ec-transfer-config= diffusion-config=""",
    "The tokenizer is always read from tokenizer.json; --tokenizer names another folder.": """
        tokenizer-mode=auto|hf|slow|mistral|deepseek_v32 skip-tokenizer-init""",
    "Give a --chat-template that takes each message's content as a string.": """
        chat-template-content-format=auto|string""",
    "Give the server's template as --chat-template.": """trust-request-chat-template
        reasoning-effort-map= response-role=assistant anthropic-disabled-thinking-effort=auto
        cohere-format= cohere-is-reasoning-model""",
    "Leave `tools` out of such a request.": "exclude-tools-when-tool-choice-none",
    "Send `strict: true` with each tool.": "tool-strict-level=auto",
    "Run the tools in the client.": "tool-server=",
    "--reasoning-parser chooses the marks around reasoning.": "reasoning-config=",
    "Send `logit_bias` with each request.": "masked-token-ids=*",
    "Send `structured_outputs` with `additionalProperties` as you want it.": """
        guided-decoding-disable-additional-properties""",
    "Send text or token ids as the prompt.": "enable-prompt-embeds enable-prompt-token-ids",
    "Replies can have logprobs, sampling masks and routed experts, and no other output.": """
        aux-output-config= enable-trace-replay""",
    "Mark the text after it is generated.": "watermark-config=",
    "Change the config with --hf-overrides.": "hf-config-path= disable-sliding-window",
    "Start the server afresh; --kv-store keeps its cache.": "checkpoint-prepare-on-startup",
    "Set CUDA_VISIBLE_DEVICES.": "device-ids=",
    "Sluice loads no plugin. Do that work in a client or a proxy.": """middleware=
        logits-processors=* logits-processor-pattern= io-processor-plugin= tool-parser-plugin=
        reasoning-parser-plugin= model-class-overrides= worker-cls=auto worker-extension-cls=
        scheduler-cls=""",
    "Sluice serves HTTP on --host and --port.": "uds= grpc grpc-port=",
    "Hide the other routes in a proxy.": "tokens-only disable-fastapi-docs",
    "Restart the gateway when its certificate changes.": "enable-ssl-refresh",
}
