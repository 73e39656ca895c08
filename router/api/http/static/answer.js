// How an answer is shown: its text with code set as code, the reason that it ended, and its waterfall.

import { bar, count, duration, element, inlineCode, restored } from "./shared.js";

const FENCE = /^\s*(`{3,})([^`]*)$/;

// Returns the text as prose and code blocks. A block that is still open is code already.
function blocks(text) {
  const parts = [{ fence: "", lines: [] }];
  for (const line of text.split(/\r?\n/)) {
    const { fence, lines } = parts.at(-1);
    const [, marks, language] = line.match(FENCE) ?? [];
    if (marks && !fence) parts.push({ fence: marks, lines: [] });
    else if (marks && marks.length >= fence.length && !language.trim()) parts.push({ fence: "", lines: [] });
    else lines.push(line);
  }
  return parts.flatMap(({ fence, lines }) => {
    const body = lines.join("\n");
    if (fence) return [element("pre", "", element("code", "", body))];
    return body.trim() ? [element("p", "", ...inlineCode(body.replace(/^\n+/, "").trimEnd()))] : [];
  });
}

// Blocks that have not changed are left alone, so that they can be selected while the rest arrives.
export function showText(box, text) {
  const fresh = blocks(text);
  const firstChange = fresh.findIndex((block, index) => !block.isEqualNode(box.children[index] ?? null));
  const kept = firstChange < 0 ? fresh.length : firstChange;
  while (box.children.length > kept) box.lastChild.remove();
  box.append(...fresh.slice(kept));
}

// Returns why an answer failed, in words.
export function failure({ status, code, message }, hasStarted) {
  const said = `${message.replace(/^overloaded: /, "").replace(/\.$/, "")}.`;
  if (status === 0) {
    return hasStarted
      ? "The connection to the router was lost, so this answer is incomplete."
      : "The router does not answer. Check that it runs, and send this again.";
  }
  if (hasStarted) return `The answer broke off: ${said}`;
  if (code === "context_length_exceeded" || status === 413) return `Too long. ${said} Shorten it, or start a new chat.`;
  if (message.startsWith("overloaded")) return `Refused, as the cluster is overloaded: ${said}`;
  if (code === "rate_limit_exceeded" || status === 429) return `This key has reached its rate limit: ${said}`;
  if (status === 503) return `The cluster is not serving: ${said}`;
  return `${status < 500 ? "Refused" : "Failed"}: ${said}`;
}

export function waterfall(timings, id) {
  const split = timings.placement === "split";
  const transfer = Math.min(timings.transfer_ms, timings.predicted_ms);
  const rate = timings.predicted_per_second ? `, ${timings.predicted_per_second.toFixed(0)} a second` : "";
  const load = timings.load_ms ? [["load", timings.load_ms, "the model had no workers"]] : [];
  const phases = [
    ["queue", timings.queue_ms - (timings.load_ms ?? 0), ""],
    ["prefill", timings.prompt_ms, `${count(timings.prompt_n, "token")}, ${timings.cache_n.toLocaleString("en")} cached`],
    ["transfer", transfer, split ? `${(timings.transfer_bytes / 1e6).toFixed(1)} MB` : "not needed"],
    ["decode", timings.predicted_ms - transfer, `${count(timings.predicted_n, "token")}${rate}`],
  ];
  const total = timings.ttft_ms + timings.predicted_ms;
  const figure = element("div", "waterfall");
  let elapsed = 0;
  const reached = timings.predicted_n ? phases : phases.slice(0, timings.prompt_ms ? 2 : 1);
  for (const [name, ms, detail] of [...load, ...reached]) {
    const track = bar(elapsed / total, ms / total);
    track.classList.add(name);
    figure.append(element("span", "name", name), track, element("span", "time", duration(ms)));
    figure.append(element("span", "dim", detail));
    elapsed += ms;
  }
  const workers = split ? `${timings.prefill_worker} → ${timings.decode_worker}` : timings.decode_worker;
  const reason = timings.placement_reason.replaceAll("_", " ");
  const tiers = restored({ host: timings.restored_host_n, store: timings.restored_store_n }, String);
  if (tiers) figure.append(element("p", "dim", `${count(timings.restored_n, "cached token")} restored${tiers}`));
  const where = timings.placement ? `${timings.placement} (${reason}): ${workers}` : "no worker had room";
  figure.append(element("p", "dim", `${where} · request ${id}`));
  return figure;
}
