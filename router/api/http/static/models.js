// The choice of a model or an adapter, and the list of them. A cluster with one model and no adapter shows neither.

import { byId, count, element, fill } from "./shared.js";

const STATES = { serving: "ok", down: "fail" };

// Its `name` is empty for the default model, until the user picks one.
export const chosen = { name: "", model: "", embeds: false, isUnloaded: false };

export function showModels(status) {
  const [models, missing] = [status.models ?? [], status.missing_models ?? []];
  const isUnloaded = ["idle", "loading"].includes(status.state);
  Object.assign(chosen, { model: status.model, embeds: status.task === "embed", isUnloaded });
  const hasChoice = models.length + missing.length > 1 || models.some((model) => model.adapters.length);
  byId("model").hidden = hasChoice;
  byId("choice").hidden = byId("models-card").hidden = !hasChoice;
  fill("model", [status.model]);
  fill("choice", models.flatMap(options));
  const shown = status.adapter ?? status.model;
  if (byId("choice").value !== shown) byId("choice").value = shown; // or an open list would lose its place
  fill("models", [...models.map((each) => row(each, figures(each))), ...missing.map((each) => row(each, each.problem))]);
}

function options({ name, adapters }) {
  return [new Option(name, name), ...adapters.map((each) => new Option(`${each.name} (adapter of ${name})`, each.name))];
}

function figures({ task, ready, active_requests, adapters }) {
  const parts = [
    task === "embed" ? "embeddings" : "",
    count(ready.prefill + ready.decode, "worker"),
    `${active_requests} open`,
    adapters.length ? count(adapters.length, "adapter") : "",
  ];
  return parts.filter(Boolean).join(" · ");
}

function row({ name, state }, detail) {
  const grade = element("span", `model-state ${STATES[state] ?? ""}`, state);
  return element("p", "", element("b", "", name), grade, element("span", "dim", detail));
}
