// The views, training, find and replace, and saving. They hear of the server's status, and announce what they change.
import { fillGrid, refreshGrid, saveGrid } from "./review-grid.js";
import { byId, counted, element, say, send } from "./review-shared.js";

const FEWEST_TO_TRAIN = 8;
const WORTH_TRAINING = 30;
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
  if (training.state === "finished") return `Loading ${training.model}…`;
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
