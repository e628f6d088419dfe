// Reading /metrics, and the rates and quantiles between two scrapes.

const SAMPLE = /^([\w:]+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

export class Scrape {
  constructor(text) {
    this.at = performance.now() / 1000;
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

  percentFilled(tier) {
    const empty = this.sum("sluice:cache_blocks", { tier, state: "empty" });
    return 100 * (1 - empty / this.sum("sluice:cache_blocks", { tier }));
  }
}

const unquote = (text) => text.replace(/\\(.)/g, (_, next) => (next === "n" ? "\n" : next));
