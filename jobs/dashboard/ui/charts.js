// Draws charts of a job's last few minutes.

import { h, svg } from "./dom.js";
import { duration } from "./format.js";
import { store, windowMs } from "./store.js";

/** @typedef {{name: string, key: Exclude<keyof Sample, "at">, color: 1 | 2 | 3}} Series */

const width = 600;
const height = 100;

/** Returns the top of the y axis: the highest value, rounded up. @type {(samples: Sample[], series: Series[]) => number} */
function axisMax(samples, series) {
  const peak = Math.max(...series.flatMap(({ key }) => samples.map((sample) => sample[key] ?? 0)), 0) || 1;
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= peak) ?? 10);
}

/** Returns the milliseconds that the x axis covers, so that a short history still fills the chart. @param {Sample[]} samples */
const timeSpan = (samples) => Math.min(Math.max(store.now - (samples[0]?.at ?? store.now), 30_000), windowMs);

/** @type {(at: number, span: number) => number} */
const xOf = (at, span) => Math.round((1 - (store.now - at) / span) * width * 10) / 10;

/** Draws one series. The line has a gap wherever samples are over 15 seconds apart. @type {(samples: Sample[], series: Series, top: number, filled: boolean) => Child} */
function line(samples, { key, color }, top, filled) {
  const span = timeSpan(samples);
  /** @type {[number, number][][]} */
  const segments = [];
  let lastAt = 0;
  for (const sample of samples) {
    const value = sample[key];
    if (value === undefined) continue;
    if (sample.at - lastAt > 15_000) segments.push([]);
    segments[segments.length - 1].push([xOf(sample.at, span), Math.round((1 - value / top) * height * 10) / 10]);
    lastAt = sample.at;
  }
  const area = segments.map((segment) => `M${segment[0][0]},${height}L${segment.join("L")}V${height}Z`).join("");
  return [
    filled && svg("path", { class: `area color${color}`, d: area }),
    svg("path", { class: `line color${color}`, d: segments.map((segment) => `M${segment.join("L")}h0`).join("") }),
  ];
}

/** @type {(kind: string, description: string, ...children: Child[]) => Element} */
const canvas = (kind, description, ...children) =>
  svg(
    "svg",
    { class: kind, viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": description },
    children,
  );

/** @param {Sample[]} samples */
export function sparkline(samples) {
  /** @type {Series} */
  const series = { name: "Written", key: "written", color: 1 };
  return canvas("sparkline", "Changes written in the last few minutes", line(samples, series, axisMax(samples, [series]), true));
}

/**
 * @param {Sample[]} samples
 * @param {Series[]} series The area under the first series is filled.
 * @param {(value: number) => string} format
 * @param {string} whenEmpty
 */
export function chart(samples, series, format, whenEmpty) {
  const top = axisMax(samples, series);
  const span = timeSpan(samples);
  /** @type {(sample: Sample | undefined, series: Series) => string} */
  const formatValue = (sample, { key }) => (sample?.[key] === undefined ? "–" : format(sample[key]));
  /** @param {Series} s */
  const latest = (s) =>
    formatValue(
      samples.slice(-5).findLast((sample) => sample[s.key] !== undefined),
      s,
    );
  const step = (2000 / span) * width;
  const columns = samples.map((sample) => {
    const values = [new Date(sample.at).toLocaleTimeString(), ...series.map((s) => `${s.name}: ${formatValue(sample, s)}`)];
    const bounds = { x: xOf(sample.at, span) - step / 2, width: step, height };
    return svg("rect", { class: "column", "data-key": sample.at, ...bounds }, svg("title", {}, values.join("\n")));
  });
  const isEmpty = !series.some(({ key }) => samples.some((sample) => sample[key]));
  return h(
    "figure",
    { class: "chart" },
    h(
      "div",
      { class: "y-axis", "aria-hidden": "true" },
      [top, top / 2, 0].map((value) => h("span", {}, format(value))),
    ),
    h(
      "div",
      { class: "plot" },
      canvas(
        "lines",
        series.map((s) => `${s.name} ${latest(s)}`).join(", "),
        svg("path", { class: "rule", d: `M0,0H${width}M0,${height / 2}H${width}M0,${height}H${width}` }),
        series.map((s, i) => line(samples, s, top, i === 0)).reverse(),
        columns,
      ),
      isEmpty && h("p", {}, whenEmpty),
    ),
    h("div", { class: "x-axis", "aria-hidden": "true" }, h("span", {}, `${duration(span / 1000)} ago`), h("span", {}, "now")),
    h(
      "figcaption",
      {},
      series.map((s) => h("span", { class: `color${s.color}` }, `${s.name} `, h("b", {}, latest(s)))),
    ),
  );
}
