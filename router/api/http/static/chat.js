// The chat box.

import { failure, showText, waterfall } from "./answer.js";
import { chosen } from "./models.js";
import { CallError, byId, call, count, duration, element, pause } from "./shared.js";

const TEMPERATURE = 0.3; // as in `kvbaton chat`
const NEAR_THE_END = 60; // pixels
const LONG_PROMPT = 1000; // characters
const SILENCE_MS = 30_000; // a router sends a keep-alive every 8 s
const RECORD_TRIES = 4;
const RECORD_WAIT_MS = 400;

let conversation = [];
let running = null;

export function startChat() {
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = byId("prompt").value;
    byId("prompt").focus();
    if (!question.trim()) return;
    if (running) byId("chat-note").textContent = "Wait for this answer, or stop it. Your message is kept.";
    else send(question);
  });
  // A quick refusal puts the question back, and the second half of a double click must not send it again.
  byId("send").addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault();
    byId("prompt").focus();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) byId("chat-form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    running?.abort();
    byId("prompt").focus();
  });
  byId("new-chat").addEventListener("click", newChat);
}

export function showWhetherItChats() {
  byId("chat-form").hidden = byId("messages").hidden = chosen.embeds;
  byId("no-chat").hidden = !chosen.embeds;
}

export function clearChat() {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
}

export function newChat() {
  clearChat();
  byId("prompt").focus();
}

async function send(question) {
  const [turns, id, startedAt] = [conversation, newRequestId(), performance.now()];
  const messages = [...turns, { role: "user", content: question }];
  const [reasoning, text] = [element("p", "reasoning dim"), element("div", "text")];
  const state = element("p", "state dim");
  const answer = element("div", "answer", reasoning, text, state);
  const say = (words, kind = "dim") =>
    following(() => Object.assign(state, { textContent: words, className: `state ${kind}` }));
  const elapsed = () => performance.now() - startedAt;
  byId("hint")?.remove();
  byId("prompt").value = "";
  byId("messages").querySelectorAll(".unsent").forEach((earlier) => earlier.remove());
  const asked = element("p", "user", question);
  byId("messages").append(asked, answer);
  setRunning(new AbortController());

  let [content, finishReason, hasStarted, timings] = ["", null, false, null];
  const ticker = setInterval(() => hasStarted || say(waiting(messages, elapsed())), 1000);
  say(waiting(messages, 0));
  byId("messages").scrollTop = byId("messages").scrollHeight;
  try {
    for await (const chunk of stream(messages, id, running.signal)) {
      const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
      content += delta.content ?? "";
      [finishReason, hasStarted, timings] = [finish_reason ?? finishReason, true, chunk.timings ?? timings];
      following(() => {
        state.textContent = "";
        reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
        showText(text, content);
      });
    }
    if (finishReason === "length") say("Cut off: the answer reached the most tokens that it may have.", "error");
    else if (!content.trim()) say("The model gave an empty answer.");
  } catch (error) {
    const moment = `${hasStarted ? "" : " before the first token"}, after ${duration(elapsed())}`;
    if (running.signal.aborted) say(`Stopped${moment}.`);
    else say(failure(error, hasStarted), "error");
    if (!content && turns === conversation && !byId("prompt").value) {
      following(() => (byId("prompt").value = question)); // the box grows, and must not cover the reason
      for (const part of [asked, answer]) part.classList.add("unsent"); // the next try takes their place
    }
  } finally {
    clearInterval(ticker);
    if (content) turns.push(messages.at(-1), { role: "assistant", content });
    setRunning(null);
  }
  timings ??= await recordedTimings(id);
  if (timings) following(() => answer.append(waterfall(timings, id)));
}

function waiting(messages, ms) {
  const characters = messages.reduce((sum, message) => sum + message.content.length, 0);
  const reason = characters < LONG_PROMPT ? "" : ` The model has ${count(characters, "character")} to read first.`;
  return `Waiting for the ${chosen.isUnloaded ? "model to load" : "first token"}${ms < 1000 ? "" : `, ${Math.round(ms / 1000)} s so far`}.${reason}`;
}

// The page names its requests, so that it can find one that ended before any reply.
function newRequestId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// An answer that ends early brings no timings, but its record has them once its router has noticed.
async function recordedTimings(id) {
  for (let tries = 0; tries < RECORD_TRIES; tries++) {
    await pause(RECORD_WAIT_MS);
    const path = `ui/timings/${id}?${new URLSearchParams({ model: chosen.model })}`;
    const timings = await call(path).then((reply) => reply.json()).catch(() => null);
    if (timings) return timings;
  }
  return null;
}

// Both buttons keep their places. Were Stop to replace Send, a double click would press both.
function setRunning(controller) {
  running = controller;
  byId("send").ariaDisabled = byId("messages").ariaBusy = String(Boolean(controller));
  byId("stop").ariaDisabled = String(!controller);
  byId("chat-note").textContent = "";
}

// Keeps the end in view, unless the user has scrolled away from it.
function following(change) {
  const box = byId("messages");
  const atTheEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END;
  change();
  if (atTheEnd) box.scrollTop = box.scrollHeight;
}

// Yields the answer's chunks, or throws a `CallError`.
async function* stream(messages, id, stop) {
  const silence = new AbortController();
  const unlessSilent = (promise) => {
    const timer = setTimeout(() => silence.abort(), SILENCE_MS);
    return promise.finally(() => clearTimeout(timer));
  };
  const model = chosen.name || chosen.model; // the one on show, which is not the default while that is missing
  const body = JSON.stringify({ model, messages, stream: true, temperature: TEMPERATURE });
  const [headers, signal] = [{ "x-request-id": id }, AbortSignal.any([stop, silence.signal])];
  const response = await unlessSilent(call("v1/chat/completions", { method: "POST", body, headers, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => unlessSilent(reader.read()).catch(() => ({ done: true }));
  let unread = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (unread + part.value).split(/\r?\n/);
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new CallError(chunk.error.type === "server_error" ? 500 : 400, chunk.error);
      yield chunk;
    }
  }
  throw new CallError(0);
}
