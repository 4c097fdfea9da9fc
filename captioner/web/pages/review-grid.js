// The grid. Its cells never move while they are read: new ones come after saving, or into places that are still free.
import { api, byId, counted, element, say } from "./review-shared.js";
import { answerOf, captionRows, draftedIds, hasOwnWords, keepDraft, saveAnswer, skipAnswer, withDraft } from "./review-store.js";

const MOST_CELLS = 24;
let cells = [];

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
export async function fillGrid(anew) {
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

export async function refreshGrid(hasNewModel) {
  if (byId("cells").inert || cells.some(({ problem }) => problem.textContent)) return;
  await fillGrid(hasNewModel && !cells.some((cell) => hasOwnWords(cell) || cell.draft.isSkipped));
}

export async function saveGrid() {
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
