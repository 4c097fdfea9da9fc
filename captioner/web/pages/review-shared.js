// All text from the data is set through textContent and value, never as markup.
export const byId = (id) => document.getElementById(id);
export const PATIENCE = 10000; // milliseconds
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export async function api(path, options = { signal: AbortSignal.timeout(PATIENCE) }) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server does not answer. Start the review again if it has stopped, and try once more.");
  });
  const result = await response.json();
  const detail = typeof result.detail === "string" ? result.detail : "That cannot be used. It may be too long.";
  if (!response.ok) throw Object.assign(new Error(detail), { status: response.status });
  return result;
}

export function send(path, body = {}, options = {}) {
  return api(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), ...options });
}

export function say(text, isAlarm = false) {
  Object.assign(byId("message"), { textContent: text, className: isAlarm ? "alarm" : "faint" });
}
