// The views, the grid, training, find and replace, and saving. They hear of the server's status, and announce what they change.
import {
  answerOf, api, byId, captionRows, counted, draftedIds, element, hasOwnWords, keepDraft, saveAnswer, say, send, skipAnswer, withDraft,
} from "./review-store.js";

const FEWEST_TO_TRAIN = 8;
const WORTH_TRAINING = 30;
const MOST_CELLS = 24;
let cells = [];
let status = null;
let previewed = ""; // Names the captions that the preview was of.

const changed = () => dispatchEvent(new Event("answers-changed"));
const guarded = (action) => (event) => action(event).catch((error) => say(error.message, true));

// One press at a time. The second click of a double click would act on what the first has only just brought.
function onPress(id, action) {
  let isBusy = false;
  byId(id).onclick = guarded(async ({ detail: clicks }) => {
    if (isBusy || clicks > 1) return;
    isBusy = true;
    await action().finally(() => (isBusy = false));
    changed();
  });
}

function advice({ counts, training, model }) {
  if (training.state === "running") return `Training ${training.model}. ${training.progress}. You can go on, or close this page.`;
  if (training.state === "stopped") return `The training of ${training.model} stopped before its end.`;
  if (training.state === "failed") return `The training failed. ${training.error}`;
  if (model) {
    const taken = counts.offered ? ` You took ${counts.taken} of ${counts.offered} unchanged.` : "";
    return `The suggestions come from ${model}.${taken}`;
  }
  if (training.suggests) return `Loading ${training.model}…`;
  if (counts.by_people >= WORTH_TRAINING) return `${counted(counts.by_people, "picture")} have a caption of your own, which is enough for a first model.`;
  return `Write about ${WORTH_TRAINING} captions of your own before the first training, or a dozen if they all follow one form. You have ${counts.by_people}.`;
}

function showTraining() {
  const { counts, training } = status;
  const isRunning = training.state === "running";
  Object.assign(byId("advice"), { textContent: advice(status), className: training.state === "failed" ? "alarm" : "" });
  byId("train").hidden = isRunning;
  byId("train").disabled = counts.by_people < FEWEST_TO_TRAIN;
  byId("train").textContent = training.state === "none" ? "Train" : "Train a new model";
  byId("resume").hidden = training.state !== "stopped";
  byId("stop").hidden = !isRunning;
  const [headline, ...details] = (training.verdict ?? "").split("\n");
  byId("verdict").hidden = !headline;
  if (byId("verdict").dataset.of !== training.model + headline) {
    byId("verdict").dataset.of = training.model + headline;
    byId("headline").textContent = headline;
    byId("details").textContent = details.join("\n");
  }
  byId("undo").hidden = !counts.undoable;
}

// The grid's cells never move while they are read: new ones come after saving, or into places that are still free.
function cellOf(found) {
  const cell = withDraft(found);
  const { text = "", confidence, confidence_kind } = cell.suggestion;
  if (!cell.draft.added && !cell.captions.length) Object.assign(cell.draft, { added: text, taken: text });
  const field = element("textarea", { value: cell.draft.added, rows: 2, dir: "auto", ariaLabel: `The caption of ${cell.id}` });
  const tick = element("input", { type: "checkbox", checked: !cell.draft.isSkipped });
  field.oninput = () => keepDraft(cell, { added: field.value });
  tick.onchange = () => keepDraft(cell, { isSkipped: !tick.checked });
  const sure = confidence_kind === "probability" ? ` · ${Math.round(100 * confidence)}% sure` : "";
  const picture = element("img", { src: `media/${cell.index}?small=true`, alt: "", loading: "lazy" });
  const label = element("label", { className: "faint" }, tick, ` ${cell.id}${sure}`);
  cell.stored = element("ul", {}, ...captionRows(cell));
  cell.problem = element("p", { className: "alarm" });
  cell.card = element("li", {}, picture, cell.stored, field, label, cell.problem);
  cell.card.oninput = ({ target }) => target === tick || (tick.checked = true);
  return cell;
}

// Pictures with unsaved words come first, in whichever view those were typed.
async function fillGrid(anew) {
  const drafted = draftedIds().slice(0, MOST_CELLS);
  const grid = await api(`grid?${new URLSearchParams(anew || !cells.length ? drafted.map((id) => ["drafted", id]) : [])}`);
  const pace = grid.is_working ? " It is still at work." : "";
  byId("grid-news").textContent = grid.to_do
    ? `The model has captioned ${grid.ready.toLocaleString("en")} of the ${counted(grid.to_do, "picture")} that are left.${pace}`
    : "Every picture has an answer.";
  if (anew) cells = [];
  if (!cells.length) byId("cells").replaceChildren();
  const more = grid.cells.filter(({ index }) => !cells.some((cell) => cell.index === index)).slice(0, MOST_CELLS - cells.length).map(cellOf);
  byId("cells").append(...more.map(({ card }) => card));
  cells.push(...more);
  byId("accept").hidden = !cells.length;
}

async function refreshGrid(hasNewModel) {
  if (byId("cells").inert || cells.some(({ problem }) => problem.textContent)) return;
  await fillGrid(hasNewModel && !cells.some((cell) => hasOwnWords(cell) || cell.draft.isSkipped));
}

async function saveGrid() {
  const left = [];
  let saved = 0;
  byId("cells").inert = true;
  for (const cell of cells) {
    try {
      await (cell.draft.isSkipped ? skipAnswer(cell) : saveAnswer(cell, answerOf(cell), cell.suggestion.model));
      saved += 1;
    } catch (error) {
      cell.stored.replaceChildren(...captionRows(cell));
      cell.problem.textContent = error.message;
      // A suggestion that nobody has touched gives way to the other tab's answer.
      if (error.status !== 409 || hasOwnWords(cell)) left.push(cell);
    }
    if (!left.includes(cell)) cell.card.remove();
  }
  byId("cells").inert = false;
  const failures = left.length ? ` Not saved: ${left.map(({ id }) => id).join(", ")}.` : "";
  say(`Saved ${counted(saved, "answer")}.${failures}`, left.length > 0);
  cells = left;
  if (!left.length) await fillGrid();
  scrollTo(0, 0);
}

const replacement = () => ({ find: byId("find").value, replace: byId("replacement").value, match_case: byId("match-case").checked, whole_words: byId("whole-words").checked });

async function preview() {
  const asked = replacement();
  byId("replace-all").disabled = true;
  const { count, changes, digest } = asked.find ? await send("replace/preview", asked) : { count: 0, changes: [] };
  if (JSON.stringify(asked) !== JSON.stringify(replacement())) return; // A later preview is under way.
  previewed = digest;
  const lines = (tag, texts) => texts.map((text) => element(tag, { textContent: text, dir: "auto" }));
  const row = ({ id, before, after }) => element("li", {}, element("span", { className: "faint", textContent: id }), ...lines("del", before), ...lines("ins", after));
  byId("changes").replaceChildren(...changes.map(row));
  const shown = count > changes.length ? ` The first ${changes.length} are shown.` : "";
  byId("matches").textContent = asked.find ? `This changes the captions of ${counted(count, "picture")}.${shown}` : "";
  byId("replace-all").disabled = !count;
}

async function replaceAll() {
  const { count } = await send(`replace?previewed=${previewed}`, replacement());
  byId("find").value = ""; // Or "cat" would be found again in "black cat".
  say(`Changed the captions of ${counted(count, "picture")}.`);
}

async function undo() {
  const { count, kept } = await send("replace/undo");
  const rest = kept ? ` ${counted(kept, "picture")} had been changed since, and stayed so.` : "";
  say(`Restored the captions of ${counted(count, "picture")}.${rest}`, kept > 0);
}

async function saveAs(kind) {
  say("Saving…");
  const { written = 0, kept = 0 } = await send(`save/${kind}?overwrite=${byId("overwrite").checked}`);
  const rest = kept ? ` ${counted(kept, "picture")} had a person's text there, and kept it. Tick the box to replace that too.` : "";
  say(`Wrote the captions of ${counted(written, "picture")}.${rest}`, kept > 0);
}

async function showView(name) {
  for (const button of byId("views").children) {
    button.ariaPressed = button.value === name;
    byId(`${button.value}-view`).hidden = button.value !== name;
  }
  byId("choosing").hidden = name !== "single";
  if (name === "grid") await (status && fillGrid(true)); // Or else the first status fills it.
  else if (name === "replace") await preview().then(() => byId("find").focus());
  else changed();
}

addEventListener("status", guarded(async ({ detail }) => {
  const hasNewModel = status && status.model !== detail.model;
  status = detail;
  showTraining();
  if (!byId("grid-view").hidden) await refreshGrid(hasNewModel);
}));
for (const button of byId("views").children) button.onclick = guarded(() => showView(button.value));
for (const [id, action] of Object.entries({ train: "start", resume: "resume", stop: "stop" })) onPress(id, () => send(`training/${action}`));
onPress("accept", saveGrid);
byId("replace-view").oninput = guarded(preview);
onPress("replace-all", () => replaceAll().finally(preview));
onPress("undo", () => undo().finally(preview));
onPress("save-text", () => saveAs("text"));
onPress("save-xmp", () => saveAs("xmp"));
