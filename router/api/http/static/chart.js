// A dot for each recent request, against its target.

import { duration, element } from "./shared.js";

const [WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM] = [320, 150, 46, 12, 314, 132];
const SPANS = [30, 60, 120, 300]; // seconds

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const percentile = (sorted, share) => sorted[Math.ceil(share * sorted.length) - 1];

// Each point has `age` in seconds and `ms`.
export function chart(points, target, phase) {
  const times = points.map((point) => point.ms).sort((a, b) => a - b);
  const highest = Math.max(1.25 * target, ...times);
  const oldest = Math.max(0, ...points.map((point) => point.age));
  const span = SPANS.find((seconds) => seconds >= oldest) ?? oldest;
  const x = (age) => RIGHT - (Math.max(0, age) / span) * (RIGHT - LEFT);
  const y = (ms) => BOTTOM - (ms / highest) * (BOTTOM - TOP);
  const label = (text, across, down, anchor) => shape("text", { x: across, y: down, "text-anchor": anchor }, text);
  const level = (ms, kind) => shape("line", { x1: LEFT, x2: RIGHT, y1: y(ms), y2: y(ms), class: kind });

  const summary = times.length
    ? `median ${duration(percentile(times, 0.5))}, 9 in 10 within ${duration(percentile(times, 0.9))}`
    : "no request in the last 5 minutes";
  const drawing = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "chart", role: "img", "aria-label": summary },
    ...[0, highest / 2, highest].flatMap((ms) => [level(ms, ""), label(duration(ms), LEFT - 5, y(ms) + 3, "end")]),
    level(target, "target"),
    label(`target ${duration(target)}`, LEFT + 2, y(target) - 3, "start"),
    label(span < 60 ? `${span} s ago` : `${Math.round(span / 60)} min ago`, LEFT, HEIGHT - 4, "start"),
    label("now", RIGHT, HEIGHT - 4, "end"),
    ...points.map(({ age, ms }) => shape("circle", { cx: x(age), cy: y(ms), r: 2.5, class: ms > target ? "fail" : phase })),
  );
  return [element("p", "dim", summary), drawing];
}
