import { answerOf, api, byId, captionRows, element, hasOwnWords, keepDraft, saveAnswer, say, skipAnswer, withDraft } from "./review-store.js";
import "./review-tools.js";

const box = byId("new");
const earlier = []; // The inputs shown before this one.
let item = null;
let model = null; // The trained one that the suggestions come from.
let suggestions = [];
let isChecking = false;
let isBusy = false;
let isLeaving = false; // What is typed meanwhile is meant for the next picture.

// One action at a time, so that a held key cannot answer for a picture that is not yet shown.
async function act(action) {
  if (isBusy) return;
  isBusy = true;
  try {
    await action();
  } catch (error) {
    say(error.message, true);
  } finally {
    isBusy = false;
  }
}

// For an action that may end on another picture. The box stays open meanwhile, so that no key is lost.
const leave = (action) => act(async () => {
  const { activeElement: field } = document;
  const caret = { original: field.dataset.original, range: [field.selectionStart, field.selectionEnd] };
  for (const caption of captionFields()) caption.readOnly = true;
  [isLeaving, box.value] = [true, ""];
  box.focus();
  try {
    await action();
    caret.original = undefined;
  } finally {
    isLeaving = false;
    if (item && box.value) keepDraft(item, { added: [item.draft.added, box.value].filter(Boolean).join(" ") });
    showFields();
    const again = captionFields().find(({ dataset }) => dataset.original === caret.original);
    (again ?? box).focus();
    again?.setSelectionRange(...caret.range);
  }
});

async function refreshStatus() {
  const status = await api("status");
  const { counts, progress, command, notices } = status;
  dispatchEvent(new CustomEvent("status", { detail: status }));
  if (item && model !== status.model) loadSuggestions(item);
  model = status.model;
  isChecking = progress.checked < progress.to_check;
  const number = (name) => counts[name].toLocaleString("en");
  for (const option of byId("filter").options) option.textContent = `${option.dataset.name} (${number(option.value)})`;
  const captioned = counts.all - counts.to_do - counts.skipped;
  Object.assign(byId("bar"), { max: counts.all, value: captioned });
  byId("counts").textContent =
    `${captioned.toLocaleString("en")} of ${number("all")} have a caption. ` +
    `You have typed ${number("typed")}, accepted ${number("accepted")} and skipped ${number("skipped")}.`;
  byId("command").textContent = command;
  const lines = [`Answers are saved in ${status.log}.`, ...notices];
  if (progress.ranked < progress.to_rank) lines.push(`Choosing the order: ${progress.ranked} of ${progress.to_rank} seen.`);
  if (isChecking) lines.push(`Checking captions: ${progress.checked} of ${progress.to_check}.`);
  byId("background").textContent = lines.join(" ");
  return counts;
}

async function following(after) {
  const query = new URLSearchParams({ filter: byId("filter").value, search: byId("search").value, after });
  const { total, items } = await api(`items?${query}`);
  return { total, items: items.filter(({ index }) => index !== after) };
}

async function show(index, isBack = false) {
  const next = index === undefined ? null : withDraft(await api(`items/${index}`));
  if (!next && isLeaving && box.value) return say("This list has no more pictures, so what you typed is still here.", true);
  if (item && item.index !== index && !isBack) earlier.push(item.index);
  item = next;
  const place = { filter: byId("filter").value, search: byId("search").value, ...(item && { item: item.index }) };
  history.replaceState(null, "", `#${new URLSearchParams(place)}`);
  byId("editor").hidden = !item;
  byId("empty").hidden = Boolean(item);
  if (place.filter === "doubtful" && isChecking) byId("empty").textContent = "The captions are still being checked.";
  else byId("empty").textContent = place.search ? "Nothing here matches the search." : "Nothing is left in this list.";
  if (item) {
    byId("picture").removeAttribute("src"); // Or the last picture would stay while this one loads.
    byId("picture").src = `media/${item.index}`;
    byId("name").textContent = item.split === "train" ? item.id : `${item.id} (${item.split})`;
    if (!isLeaving) showFields();
    loadSuggestions(item);
  }
  showList().catch(() => {}); // Not awaited: keys that are pressed once the picture shows must reach the box.
}

async function showList() {
  const shown = item?.index;
  const { total, items } = await following(shown ?? -1);
  if (item?.index !== shown) return;
  byId("next-title").textContent = `Next, of ${total.toLocaleString("en")} in this list`;
  const button = ({ index, id }) => element("button", { textContent: id, title: id, tabIndex: -1, onclick: () => leave(() => show(index)) });
  byId("next").replaceChildren(...items.slice(0, 12).map((entry) => element("li", {}, button(entry))));
}

const captionFields = () => [...byId("captions").querySelectorAll("textarea")];

function showFields() {
  if (!item) return;
  byId("captions").replaceChildren(...captionRows(item, byId("filter").value));
  box.value = item.draft.added;
}

async function loadSuggestions(own) {
  suggestions = [];
  byId("suggestions").replaceChildren(element("li", { className: "faint", textContent: "Looking…" }));
  try {
    const found = await api(`items/${own.index}/suggestions`, {}); // A large model may take long.
    if (item?.index !== own.index) return;
    suggestions = found;
    showSuggestions();
    const [next] = (await following(own.index)).items;
    if (next) api(`items/${next.index}/suggestions`, {}).catch(() => {}); // Ready by the time that it is shown.
  } catch (error) {
    if (item?.index === own.index) byId("suggestions").replaceChildren(element("li", { className: "alarm", textContent: `No suggestions. ${error.message}` }));
  }
}

function showSuggestions() {
  const rows = suggestions.map(({ text, confidence, confidence_kind }, place) => {
    const chance = confidence_kind === "probability" ? `${Math.round(100 * confidence)}% sure` : ""; // A ranking is none.
    const sure = element("span", { className: "faint", textContent: chance });
    const properties = { className: place === chosen() ? "chosen" : "", tabIndex: -1, onclick: () => choose(place) };
    return element("li", {}, element("button", properties, element("span", { textContent: text, dir: "auto" }), sure));
  });
  byId("suggestions").replaceChildren(...rows);
}

const chosen = () => suggestions.findIndex(({ text }) => text === item.draft.taken && text === item.draft.added);
const holdsOwnWords = () => box.value !== "" && box.value !== item.draft.taken;

function choose(place) {
  if (!suggestions.length || isLeaving) return;
  const text = suggestions[Math.min(suggestions.length - 1, place)]?.text ?? "";
  keepDraft(item, { taken: text });
  box.focus();
  box.select();
  document.execCommand("insertText", false, text); // Unlike setting the value, this can be undone.
}

async function save(andGoOn) {
  const captions = answerOf(item, byId("filter").value);
  if (!captions.length && !item.captions.length) return say("Type a caption, take a suggestion with ↓, or skip with Alt+↓.", true);
  say(`Saving ${item.id}…`);
  await saveAnswer(item, captions, suggestions[0]?.model);
  await finish(`Saved ${item.id}.`, andGoOn);
}

async function skip() {
  await skipAnswer(item);
  await finish(`Skipped ${item.id}.${hasOwnWords(item) ? " What you typed is kept, but not saved." : ""}`, true);
}

async function finish(outcome, andGoOn) {
  refreshStatus().catch(() => {});
  say(outcome);
  if (andGoOn) await goOn().catch((error) => say(`${outcome} The next picture cannot be shown. ${error.message}`, true));
}

const goOn = async () => show((await following(item?.index ?? -1)).items[0]?.index);
const back = async () => earlier.length && show(earlier.at(-1), true).then(() => earlier.pop());

async function showFirst() {
  let { items } = await following(-1);
  if (!items.length && byId("search").value && byId("filter").value === "to_do") {
    byId("filter").value = "all"; // Those have no captions to search.
    ({ items } = await following(-1));
  }
  await show(items[0]?.index);
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
  const isAlt = event.altKey && target !== byId("filter"); // There it opens the menu.
  const picks = () => isPlain && !event.shiftKey && target === box && !holdsOwnWords();
  let action;
  if (byId("single-view").hidden || target.closest("#views, #training")) return;
  if (event.isComposing) return; // Enter also ends a word in Chinese and Japanese.
  if (key === "k" && (event.ctrlKey || event.metaKey)) action = () => byId("search").select();
  else if (key === "ArrowUp" && isAlt) action = () => leave(back);
  else if (!item) return;
  else if (key === "ArrowDown" && isAlt) action = () => leave(skip);
  else if (key === "Enter" && target.tagName === "TEXTAREA") action = () => event.repeat || leave(() => save(!event.shiftKey));
  else if ((key === "Enter" || key === "Escape") && target.closest("header")) action = () => box.focus();
  else if (key === "ArrowDown" && picks()) action = () => choose(chosen() + 1);
  else if (key === "ArrowUp" && picks()) action = () => choose(chosen() - 1);
  else return;
  event.preventDefault();
  action();
});

box.oninput = () => {
  if (isLeaving) return;
  keepDraft(item, { added: box.value, ...(!box.value && { taken: null }) });
  if (suggestions.length) showSuggestions();
};
byId("save").onclick = () => leave(() => save(true));
byId("add").onclick = () => leave(() => save(false));
byId("skip").onclick = () => leave(skip);
byId("back").onclick = () => leave(back);

let pause;
function listChanged() {
  clearTimeout(pause);
  pause = setTimeout(() => (isBusy ? listChanged() : act(showFirst)), 150);
}
byId("filter").onchange = byId("search").oninput = listChanged;

leave(async () => {
  const place = new URLSearchParams(location.hash.slice(1));
  const counts = await refreshStatus();
  byId("filter").value = place.get("filter") in counts ? place.get("filter") : counts.to_do ? "to_do" : "all";
  byId("search").value = place.get("search") ?? "";
  const index = Number(place.get("item") ?? NaN);
  await (index < counts.all ? show(index) : goOn());
});

async function poll() {
  await refreshStatus();
  if (!item && !isBusy) await act(showFirst); // A list may fill while captions are checked.
}
addEventListener("answers-changed", () => act(async () => {
  await refreshStatus();
  if (byId("single-view").hidden) return;
  const isAnswered = item && byId("filter").value === "to_do" && (await api(`items/${item.index}`)).revision !== item.revision;
  await (item && (!isAnswered || hasOwnWords(withDraft(item))) ? show(item.index) : showFirst());
  box.focus();
}));
setInterval(() => poll().catch(() => {}), 3000);
