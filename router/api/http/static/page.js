// Asks for a key if the cluster has keys, and keeps the cluster's half of the page fresh.

import { chart } from "./chart.js";
import { clearChat, newChat, showWhetherItChats, startChat } from "./chat.js";
import { chosen, showModels } from "./models.js";
import { apiKey, bar, byId, call, count, element, fill, inlineCode, pause, percent, restored, size } from "./shared.js";

const REFRESH_MS = 1500;
const TIMEOUT_MS = 10_000;
const NO_ANSWER = {
  grade: "fail",
  title: "The router does not answer",
  evidence: ["the figures below are the last that it gave"],
  advice: "Check that `kvbaton serve` runs, and that this address reaches it. The page keeps trying.",
};
const main = document.querySelector("main");

async function refresh() {
  const [key, name] = [apiKey.get(), chosen.name];
  try {
    const path = name ? `ui/live?${new URLSearchParams({ model: name })}` : "ui/live";
    const figures = await (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
    if (key === apiKey.get() && name === chosen.name) show(figures);
  } catch (error) {
    if (error.status === 404 && name) {
      if (name === chosen.name) await choose("", `${name} is no longer served, so this is the default model.`);
    } else if (error.status !== 401) {
      showState("no answer from the router", "fail");
      showFindings([NO_ANSWER]);
      main.classList.add("stale");
    } else if (key === apiKey.get()) {
      askForKey(key ? error.message : "");
    }
  }
}

// A conversation belongs to one model, so another starts a new one.
async function choose(name, note = "") {
  chosen.name = name;
  clearChat();
  if (note) byId("messages").append(Object.assign(element("p", "dim", note), { id: "hint" }));
  await refresh();
}

function askForKey(problem) {
  apiKey.forget();
  main.hidden = byId("choice").hidden = byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  byId("key-problem").textContent = problem;
  byId("model").textContent = byId("summary").textContent = "";
  byId("key").focus();
  showState("needs a key", "");
}

function showState(text, grade) {
  if (byId("state").textContent !== text) byId("state").textContent = text; // or a screen reader would repeat it
  byId("state").className = grade;
}

function show(figures) {
  const { status, findings, requests } = figures;
  const own = status.models?.filter((model) => model.name === status.model) ?? status.routers;
  const total = (name) => own.reduce((sum, each) => sum + each[name], 0);
  const wasHidden = main.hidden;
  main.hidden = false;
  if (wasHidden) byId("prompt").focus({ preventScroll: true });
  main.classList.remove("stale");
  byId("key-form").hidden = true;
  byId("forget-key").hidden = !apiKey.get();
  const isFaulty = findings[0].grade === "fail";
  showModels(status);
  showWhetherItChats();
  if (chosen.isUnloaded && !isFaulty) showState(status.state, "");
  else showState(!status.serving ? "not serving" : isFaulty ? "degraded" : "serving", isFaulty ? "fail" : "ok");
  main.classList.toggle("embeds", chosen.embeds);
  fill("ttft-title", [chosen.embeds ? "Wait for a worker" : "Time to first token (TTFT)"]);
  fill("summary", [
    `placement ${status.placement} · ${total("active_requests")} open · ${total("queued_requests")} queued`,
    chosen.embeds ? "" : ` · cache hits ${percent(figures.hit_rate)}${restored(figures.restored_rates ?? {}, percent)}`,
    figures.own_only ? " · timings are this key's" : "",
  ]);

  showFindings(findings);
  for (const [kind, phase] of [["ttft", "prefill"], ["tpot", "decode"]]) {
    const points = requests.map((request) => ({ age: request.age_seconds, ms: request[`${kind}_ms`] }));
    const target = status.targets[`${kind}_seconds`] * 1000;
    fill(`${kind}-chart`, chart(points.filter((point) => point.ms !== null), target, phase));
    const workers = status.workers.filter((each) => each.role === phase);
    const rows = workers.map((each) => worker(each, figures.hit_rates[each.id]));
    fill(`${phase}-pool`, rows.length ? rows : [element("p", "dim", "No workers")]);
  }
  byId("tiers-card").hidden = !status.tiers?.length;
  fill("tiers", (status.tiers ?? []).map(tier));
  fill("events", status.events.length ? status.events.map(event).reverse() : [element("li", "dim", "None yet")]);
}

function showFindings(findings) {
  byId("verdict").className = `card ${findings[0].grade}`;
  fill("verdict", findings.flatMap(finding));
}

function finding({ title, evidence, advice }) {
  const list = element("ul", "", ...evidence.map((line) => element("li", "", ...inlineCode(line))));
  return [element("h2", "", title), list, ...(advice ? [element("p", "", ...inlineCode(advice))] : [])];
}

function worker(facts, hitRate) {
  const state = element("span", facts.state === "ready" ? "dim" : "error", ` ${facts.state} on ${facts.host}`);
  const row = element("div", "worker", element("p", "", element("b", "", facts.id), state));
  if (facts.state === "unreachable") return row;
  const load = `${count(facts.active_requests, "request")}, ${count(facts.booked_tokens, "token")} booked`;
  row.append(element("p", "", hitRate === undefined || chosen.embeds ? load : `${load}, ${percent(hitRate)} hits`));
  if (chosen.embeds) return row;
  for (const [name, pages] of [["KV held", facts.kv_pages_held], ["KV cached", facts.kv_pages_cached]]) {
    const share = pages / facts.kv_pages_total;
    row.append(element("span", "dim", name), bar(0, share), percent(share));
  }
  return row;
}

function tier(facts) {
  const where = `${facts.problem ? " failing" : ""} on ${facts.hosts.join(", ")}`;
  const state = element("span", facts.problem ? "error" : "dim", where);
  const failed = facts.saves_failed + facts.restores_failed;
  const figures = [
    `${count(facts.tokens_saved, "token")} saved, ${facts.tokens_restored.toLocaleString("en")} restored`,
    facts.read_bytes_per_second ? ` at ${size(facts.read_bytes_per_second)}/s` : "",
    failed ? `, ${count(failed, "failure")}` : "",
  ];
  const share = Math.min(1, facts.used_bytes / facts.limit_bytes);
  const used = [bar(0, share), `${size(facts.used_bytes)} of ${size(facts.limit_bytes)}`];
  const name = element("p", "", element("b", "", facts.kind === "host" ? "Host memory" : "Store"), state);
  return element("div", "worker", name, element("p", "", ...figures), element("span", "dim", "Used"), ...used);
}

function event({ time, text }) {
  return element("li", "", element("time", "", new Date(time).toLocaleTimeString()), text);
}

byId("key-form").addEventListener("submit", (submitted) => {
  submitted.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("an API key has only ASCII characters");
  apiKey.set(key);
  return refresh();
});
byId("forget-key").addEventListener("click", () => {
  newChat();
  askForKey("");
});
byId("choice").addEventListener("change", () => choose(byId("choice").value));
startChat();

for (;;) {
  if (!document.hidden && (byId("key-form").hidden || apiKey.get())) await refresh();
  await pause(REFRESH_MS);
}
