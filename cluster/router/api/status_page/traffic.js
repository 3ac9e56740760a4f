// Rates and latencies, from the differences between snapshots of the router's counters.

import { byId, count, duration, element, percent, show, speed } from "./dom.js";

const HISTORY_SECONDS = 120;
const RATE_SECONDS = 5;
const LATENCY_SECONDS = 30;
const histories = new Map();
let history;

class Interval {
  constructor(last, seconds) {
    this.last = last;
    this.first = history.find((snapshot) => snapshot.time >= last.time - seconds);
  }

  increase = (name) => (this.last.totals[name] ?? 0) - (this.first.totals[name] ?? 0);
  rate = (name) => this.increase(name) / (this.last.time - this.first.time);
  mean = (name) => this.increase(`${name}_sum`) / this.increase(`${name}_count`);

  // The bucket that holds the 95th percentile, which is all that a histogram knows of it.
  p95(name) {
    const [first, last] = [this.first, this.last].map((snapshot) => snapshot.buckets[`${name}_bucket`] ?? {});
    const needed = 0.95 * this.increase(`${name}_count`);
    const bounds = Object.keys(last).filter((bound) => needed > 0 && last[bound] - (first[bound] ?? 0) >= needed);
    return Math.min(...bounds.map((bound) => Number(bound.replace("Inf", "Infinity"))));
  }
}

const latency = (name, title, more) => ({
  title,
  seconds: LATENCY_SECONDS,
  value: (interval) => interval.mean(name),
  format: duration,
  detail: (interval) => `95% within ${duration(interval.p95(name))}\n${more(interval)}`,
});

const TILES = [
  {
    title: "Output tokens a second",
    seconds: RATE_SECONDS,
    value: (interval) => interval.rate("generated_tokens_total"),
    format: count,
    detail: (interval) =>
      `${count(interval.rate("requests_total"))} requests a second\n` +
      `${count(interval.rate("rejected_requests_total"))} refused a second`,
  },
  {
    title: "Prompt tokens a second",
    seconds: RATE_SECONDS,
    value: (interval) => interval.rate("prompt_tokens_total"),
    format: count,
    detail: (interval) =>
      `${percent(interval.increase("cached_tokens_total") / interval.increase("prompt_tokens_total"))} cached\n` +
      `${speed(interval.rate("kv_transfer_bytes_total"))} of KV moved`,
  },
  latency("time_to_first_token_seconds", "Mean time to first token", (interval) =>
    [["queue", "queue_seconds"], ["prefill", "prefill_seconds"], ["transfer", "handoff_seconds"]]
      .map(([part, name]) => `${part} ${duration(interval.mean(name))}`.replaceAll(" ", "\u00a0"))
      .join(" · "),
  ),
  latency("inter_token_latency_seconds", "Mean time between tokens", (interval) =>
    `${count(interval.increase("failovers_total"))} failovers · ${count(interval.increase("preemptions_total"))} preemptions`,
  ),
];

export function showTraffic({ router, time, totals, buckets }) {
  // Behind a balancer, or after a restart, the counters are another router's.
  const kept = (histories.get(router) ?? []).filter((snapshot) => snapshot.time > time - HISTORY_SECONDS);
  history = [...kept, { time, totals, buckets }];
  histories.set(router, history);
  show(byId("tiles"), ...TILES.map(tile));
}

function tile({ title, seconds, value, format, detail }) {
  const intervals = history.map((snapshot) => new Interval(snapshot, seconds));
  const now = intervals.at(-1);
  const made = element(
    "div",
    "card",
    element("h3", "", title),
    element("strong", "", format(value(now))),
    sparkline(intervals.map((interval) => [interval.last.time - now.last.time, value(interval)])),
    element("p", "quiet", detail(now)),
  );
  made.title = `Over the last ${seconds} s. The line shows up to ${HISTORY_SECONDS} s.`;
  return made;
}

function sparkline(points) {
  const span = Math.max(-points[0][0], LATENCY_SECONDS);
  const top = Math.max(...points.map(([, value]) => value).filter(Number.isFinite)) || 1;
  const moves = points.map(([age, value], index) => {
    if (!Number.isFinite(value)) return "";
    const place = `${100 + (100 * age) / span} ${100 - (90 * value) / top}`;
    return Number.isFinite(points[index - 1]?.[1]) ? `L${place}` : `M${place}h0`;
  });
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  svg.append(shape("path", { d: moves.join(""), "vector-effect": "non-scaling-stroke" }));
  return svg;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
