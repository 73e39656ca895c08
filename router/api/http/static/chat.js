// The chat box, and each answer's waterfall.

import { bar, byId, call, count, duration, element, restored } from "./shared.js";

const TEMPERATURE = 0.3; // as in `kvbaton chat`
const NEAR_THE_END = 60; // pixels

let conversation = [];
let running = null;

export function startChat() {
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = byId("prompt").value;
    if (question.trim() && !running) send(question);
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", newChat);
}

export function newChat() {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
}

async function send(question) {
  const turns = conversation;
  const message = { role: "user", content: question };
  const reasoning = element("p", "reasoning dim");
  const text = element("p", "text");
  const answer = element("div", "answer", reasoning, text);
  byId("hint")?.remove();
  byId("prompt").value = "";
  byId("messages").append(element("p", "user", question), answer);
  answer.scrollIntoView({ block: "nearest" });
  setRunning(new AbortController());
  try {
    for await (const chunk of stream([...turns, message], running.signal)) {
      following(() => {
        const delta = chunk.choices[0]?.delta ?? {};
        reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
        text.append(delta.content ?? "");
        if (chunk.timings) answer.append(waterfall(chunk.timings, chunk.id.replace("chatcmpl-", "")));
      });
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    following(() => answer.append(element("p", stopped ? "dim" : "error", stopped ? "Stopped" : error.message)));
    if (!stopped && !text.textContent) byId("prompt").value ||= question;
  } finally {
    if (text.textContent) turns.push(message, { role: "assistant", content: text.textContent });
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

// Keeps the end in view, unless the user has scrolled away from it.
function following(change) {
  const box = byId("messages");
  const atTheEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END;
  change();
  if (atTheEnd) box.scrollTop = box.scrollHeight;
}

async function* stream(messages, signal) {
  const body = JSON.stringify({ messages, stream: true, temperature: TEMPERATURE });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.replace(/^data: /, "");
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

function waterfall(timings, id) {
  const split = timings.placement === "split";
  const transfer = Math.min(timings.transfer_ms, timings.predicted_ms);
  const phases = [
    ["queue", timings.queue_ms, ""],
    ["prefill", timings.prompt_ms, `${count(timings.prompt_n, "token")}, ${timings.cache_n} cached`],
    ["transfer", transfer, split ? `${(timings.transfer_bytes / 1e6).toFixed(1)} MB` : "not needed"],
    [
      "decode",
      timings.predicted_ms - transfer,
      `${count(timings.predicted_n, "token")}, ${timings.predicted_per_second.toFixed(0)} a second`,
    ],
  ];
  const total = timings.ttft_ms + timings.predicted_ms;
  const figure = element("div", "waterfall");
  let elapsed = 0;
  for (const [name, ms, detail] of phases) {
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
  figure.append(element("p", "dim", `${timings.placement} (${reason}): ${workers} · request ${id}`));
  return figure;
}
