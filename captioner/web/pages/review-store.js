// What every view shares: the way to the server, and each input's stored captions, revision and one unsaved draft.
// All text from the data is set through textContent and value, never as markup.
export const byId = (id) => document.getElementById(id);
const PATIENCE = 10000; // milliseconds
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
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({ detail: `The server answered: ${response.statusText}.` }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export function send(path, body = {}, options = {}) {
  return api(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), ...options });
}

export function say(text, isAlarm = false) {
  Object.assign(byId("message"), { textContent: text, className: isAlarm ? "alarm" : "faint" });
}

let log = "";
addEventListener("status", ({ detail }) => (log = detail.log));

// The new caption, the suggestion that was put there, and each edit by the text that it replaces.
const emptyDraft = () => ({ added: "", taken: null, edits: [], isSkipped: false });
const draftKey = (item) => JSON.stringify([log, item.split, item.id]);
const storedDraft = (key) => JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key));

export const withDraft = (item) => ({ ...item, draft: storedDraft(draftKey(item)) ?? emptyDraft() });
export const hasOwnWords = ({ draft }) => Boolean(draft.edits.length || (draft.added && draft.added !== draft.taken));

// The tab's own copy is safe from other tabs, and the browser's outlives the tab.
export function keepDraft(item, changes) {
  const [key, last] = [draftKey(item), JSON.stringify(item.draft)];
  const draft = Object.assign(item.draft, { isSkipped: false }, changes);
  for (const storage of [sessionStorage, localStorage]) {
    if (draft.added || draft.edits.length) storage.setItem(key, JSON.stringify(draft));
    else if (storage.getItem(key) === last) storage.removeItem(key);
  }
}

export function draftedIds() {
  const isWaiting = (draft) => !draft.isSkipped && hasOwnWords({ draft });
  const isDraft = (key) => ["train", "validation", "test"].some((split) => key.startsWith(JSON.stringify([log, split]).slice(0, -1)));
  const keys = Object.keys({ ...sessionStorage, ...localStorage }).filter(isDraft);
  return keys.filter((key) => isWaiting(storedDraft(key))).map((key) => JSON.parse(key)[2]);
}

// The stored captions as the draft has them. An edit outlasts its caption, which another tab may have changed.
function editedCaptions({ captions, draft }) {
  const edits = new Map(draft.edits);
  const stored = captions.map((caption) => ({ ...caption, value: edits.get(caption.text) ?? caption.text }));
  const isLeftOver = ([text, value]) => value.trim() && !stored.some((one) => one.text === text || one.text === value.trim());
  return [...stored, ...draft.edits.filter(isLeftOver).map(([text, value]) => ({ text, value }))];
}

// In the list of a flag, a new caption replaces those that have that flag.
const isReplacedIn = (list, caption) => ["doubtful", "contradicting"].includes(list) && Boolean(caption[list]);

export function captionRows(item, list) {
  return editedCaptions(item).map((caption) => {
    const { text, value, by_model, doubtful, contradicting } = caption;
    const field = element("textarea", { value, rows: 1, dir: "auto", ariaLabel: "A caption" });
    field.dataset.original = text;
    field.oninput = () => keepDraft(item, { edits: [...new Map(item.draft.edits).set(text, field.value)].filter(([old, now]) => old !== now) });
    const doubt = [doubtful && "May not fit the picture.", contradicting && `Its row says ${contradicting}.`,
                   isReplacedIn(list, caption) && "A new caption replaces it."].filter(Boolean).join(" ");
    const notes = [value !== text && element("span", { textContent: "Your change is not saved. ", className: "alarm" }),
                   by_model && element("span", { textContent: "Written by a model. " }),
                   doubt && element("span", { textContent: doubt, className: "alarm" })];
    return element("li", {}, field, element("div", { className: "faint" }, ...notes.filter(Boolean)));
  });
}

// A caption is the model's if it was taken from the model, and is unchanged.
export function answerOf(item, list) {
  const added = item.draft.added.trim();
  const kept = editedCaptions(item).filter((one) => !(added && isReplacedIn(list, one) && one.value === one.text));
  const captions = kept.map(({ text, value, by_model }) => [value, Boolean(by_model) && value.trim() === text]);
  return [...captions, [added, added === item.draft.taken?.trim()]].filter(([text]) => text.trim());
}

// After a conflict the item holds what the other tab saved, beside its own draft. So the next save keeps both.
async function put(item, captions, model) {
  const answer = { id: item.id, revision: item.revision, captions, suggested_by: model };
  try {
    Object.assign(item, await send(`items/${item.index}`, answer, { method: "PUT", signal: AbortSignal.timeout(PATIENCE) }));
  } catch (error) {
    if (error.status === 409) {
      const current = await api(`items/${item.index}`).catch(() => item);
      if (current.id === item.id) Object.assign(item, current);
    }
    throw Object.assign(error, { message: `Not saved. ${error.message}` });
  }
}

export async function saveAnswer(item, captions, model) {
  await put(item, captions, model);
  keepDraft(item, emptyDraft());
}

export async function skipAnswer(item) {
  if (!item.captions.length) await put(item, []);
  keepDraft(item, hasOwnWords(item) ? { isSkipped: true } : emptyDraft());
}
