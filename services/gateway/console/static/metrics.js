// Reading /metrics, and the rates and quantiles between two scrapes.

const SAMPLE = /^([\w:]+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

export class Scrape {
  constructor(text) {
    this.at = Date.now() / 1000;
    this.samples = [];
    for (const line of text.split("\n")) {
      const [, name, labels, value] = SAMPLE.exec(line) ?? [];
      if (!name) continue;
      const pairs = [...labels.matchAll(LABEL)].map(([, key, text]) => [key, unquote(text)]);
      this.samples.push({ name, labels: Object.fromEntries(pairs), value: Number(value) });
    }
  }

  find(name, wanted = {}) {
    const matches = (labels) => Object.entries(wanted).every(([key, text]) => labels[key] === text);
    return this.samples.filter((sample) => sample.name === name && matches(sample.labels));
  }

  sum(name, wanted) {
    return this.find(name, wanted).reduce((total, sample) => total + sample.value, 0);
  }

  // NaN, which a plot leaves blank, if the counter has started again.
  rate(name, earlier) {
    const increase = this.sum(name) - earlier.sum(name);
    return increase < 0 ? NaN : increase / (this.at - earlier.at);
  }

  // As Prometheus does: linear within the bucket that holds the rank.
  quantile(name, share, earlier) {
    const before = earlier.find(`${name}_bucket`);
    const buckets = this.find(`${name}_bucket`).map((sample, index) => ({
      bound: Number(sample.labels.le),
      count: sample.value - (before[index]?.value ?? 0),
    }));
    const rank = share * buckets.at(-1)?.count;
    if (!(rank > 0)) return NaN;
    const index = buckets.findIndex((bucket) => bucket.count >= rank);
    const [low, high] = [buckets[index - 1] ?? { bound: 0, count: 0 }, buckets[index]];
    if (!Number.isFinite(high.bound)) return low.bound;
    return low.bound + ((high.bound - low.bound) * (rank - low.count)) / (high.count - low.count);
  }

  filled(tier) {
    const empty = this.sum("sluice:cache_blocks", { tier, state: "empty" });
    return 1 - empty / this.sum("sluice:cache_blocks", { tier });
  }

  // As /admin/state has it.
  get state() {
    if (this.sum("sluice:shutting_down")) return "shutting_down";
    if (!this.sum("sluice:redis_up")) return "redis_down";
    if (!this.sum("sluice:replicas_ready")) return "no_replica";
    if (this.sum("sluice:sleeping")) return "asleep";
    return this.sum("sluice:paused") ? "paused" : "serving";
  }

  // As /admin/history has it.
  pointSince(earlier) {
    const [first, between] = ["vllm:time_to_first_token_seconds", "vllm:inter_token_latency_seconds"];
    return {
      at: this.at,
      state: this.state,
      output_tokens_per_second: this.rate("vllm:generation_tokens_total", earlier),
      prompt_tokens_per_second: this.rate("vllm:prompt_tokens_total", earlier),
      first_token_p50: this.quantile(first, 0.5, earlier),
      first_token_p99: this.quantile(first, 0.99, earlier),
      between_tokens_p50: this.quantile(between, 0.5, earlier),
      between_tokens_p99: this.quantile(between, 0.99, earlier),
      device_filled: this.filled("device"),
      host_filled: this.filled("host"),
    };
  }
}

const unquote = (text) => text.replace(/\\(.)/g, (_, next) => (next === "n" ? "\n" : next));
