// Everything that the page shows goes through `element`, which makes text of strings, and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// What has not changed is left alone, so that it can be selected and copied.
export function fill(id, children) {
  const [box, fresh] = [byId(id), element("div", "", ...children)];
  if (box.innerHTML !== fresh.innerHTML) box.replaceChildren(...fresh.childNodes);
}

// Returns the text in pieces, with what stands between backticks as code.
export function inlineCode(text) {
  return text.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
}

export function bar(start, length) {
  const filled = element("div", "");
  filled.style.marginLeft = `${Math.min(start, 0.99) * 100}%`;
  filled.style.width = `${length * 100}%`;
  return element("div", "track", ...(length > 0 ? [filled] : []));
}

export function duration(ms) {
  if (ms >= 1000) return `${Number((ms / 1000).toFixed(1))} s`;
  return `${Number(ms.toFixed(ms >= 10 ? 0 : 1))} ms`;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "none yet" : `${Math.round(share * 100)}%`);

const TIER_NAMES = { host: "host memory", store: "the store" };

export function size(bytes) {
  const [unit, scale] = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6]].find(([, least]) => bytes >= least) ?? ["kB", 1e3];
  return `${(bytes / scale).toFixed(1)} ${unit}`;
}

// What came from each kind of tier, in brackets, or nothing.
export function restored(amounts, format) {
  const parts = Object.keys(TIER_NAMES).filter((kind) => amounts[kind]);
  return parts.length ? ` (${parts.map((kind) => `${format(amounts[kind])} from ${TIER_NAMES[kind]}`).join(", ")})` : "";
}

const KEY_NAME = "kvbaton-api-key";
export const apiKey = {
  get: () => sessionStorage.getItem(KEY_NAME),
  set: (key) => sessionStorage.setItem(KEY_NAME, key),
  forget: () => sessionStorage.removeItem(KEY_NAME),
};

// A status of 0 means that the router did not answer, or stopped answering.
export class CallError extends Error {
  constructor(status, error) {
    super(error?.message ?? `HTTP status ${status}`);
    this.status = status;
    this.code = error?.code;
  }
}

export async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...options.headers };
  if (apiKey.get()) headers.authorization = `Bearer ${apiKey.get()}`;
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(new CallError(0)));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new CallError(response.status, body?.error);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
