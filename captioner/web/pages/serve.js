const $ = (id) => document.getElementById(id);
const token = $("token");
const AT_ONCE = 4; // More could fill the server's queue.
const THUMBNAIL_SIDE = 320;
const GONE = "The server does not answer. It may have stopped. The page keeps trying, and your captions are kept.";
let waiting = [];
let results = JSON.parse(sessionStorage.getItem("results") ?? "[]"); // Newest first: name, size, caption, mark, sure, error, thumbnail.
const cards = new WeakMap();
let running = 0;
let keeping;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function cardOf(result) {
  const card = element("li");
  cards.set(result, card);
  const state = result.caption !== undefined ? "" : result.error ? "alarm" : "faint";
  const text = result.error ?? (result.caption === undefined ? "Waiting…" : result.caption + (result.sure ?? ""));
  card.append(
    result.thumbnail ? element("img", { src: result.thumbnail, alt: "" }) : element("div", { className: "blank" }),
    element("p", { className: `caption ${state}`, textContent: text, dir: "auto" }),
    element("p", { className: "name faint", textContent: result.name }),
  );
  return card;
}

function showResults() {
  $("results").replaceChildren();
  for (const result of results) $("results").append(cards.get(result) ?? cardOf(result));
  showCount();
}

function showCount() {
  const done = results.filter((result) => result.caption !== undefined).length;
  $("count").textContent = results.length ? `${done} of ${results.length} captioned` : "";
  $("save").hidden = !done;
  $("clear").hidden = !results.length;
}

// The tab's storage outlives Back and reload. When it is full, thumbnails go and captions stay.
function keep() {
  clearTimeout(keeping);
  keeping = undefined;
  const unfinished = { error: "The page was left before this was captioned. Add it again." };
  const kept = results.map((result) => (result.caption === undefined ? { ...unfinished, ...result } : result));
  for (const thumbnails of [200, 50, 0]) {
    const lighter = kept.map((result, place) => (place < thumbnails ? result : { ...result, thumbnail: undefined }));
    try {
      return sessionStorage.setItem("results", JSON.stringify(lighter));
    } catch {}
  }
  $("message").textContent = "These are too many captions to keep over a reload. Save them as CSV.";
}

// A file that comes again takes the place of its row. Two files of one name may come from different folders.
function add(files) {
  const context = Object.fromEntries([...$("facts").querySelectorAll("input")].map(({ name, value }) => [name, value]));
  const added = files.map(({ file, name }) => ({ file, context, result: { name, size: file.size } }));
  const sizes = new Map(files.map(({ file, name }) => [name, file.size]));
  const isBack = ({ name, size, error }) => sizes.has(name) && (error || name.includes("/") || size === sizes.get(name));
  results = [...added.map(({ result }) => result), ...results.filter((result) => !isBack(result))];
  waiting = [...waiting.filter(({ result }) => !isBack(result)), ...added];
  showResults();
  while (running < AT_ONCE && waiting.length) work();
}

async function work() {
  running += 1;
  while (waiting.length) {
    const { file, context, result } = waiting.shift();
    try {
      Object.assign(result, await captionOf(file, context), { thumbnail: await thumbnailOf(file).catch(() => undefined) });
    } catch (error) {
      result.error = error.message;
    }
    cards.get(result).replaceWith(cardOf(result));
    showCount();
    keeping ??= setTimeout(keep, 1000);
  }
  running -= 1;
}

// Waits while the queue is full or the server is gone. A proxy says the latter with 502 or 504.
async function ask(path, options = {}) {
  for (let wait = 500; ; wait = Math.min(2 * wait, 5000)) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...authorization() } }).catch(() => null);
    if (response && ![502, 503, 504].includes(response.status)) {
      $("message").textContent = "";
      if (response.ok) return response;
      const refusal = await response.json().catch(() => ({}));
      const fromProxy = response.status === 413 ? "The file is too large for the proxy." : `The server answered ${response.status}.`;
      throw new Error(refusal.detail ?? fromProxy);
    }
    $("message").textContent = response?.status === 503 ? "The server is busy. Waiting for a turn…" : GONE;
    await new Promise((resolve) => setTimeout(resolve, wait));
  }
}

function send(path, file) {
  return ask(path, { method: "POST", headers: { "Content-Type": "application/octet-stream" }, body: file });
}

// Only a JPEG is sure to be opaque. The server draws the others on the backing that the model sees.
async function thumbnailOf(file) {
  const picture = await createImageBitmap(file.type === "image/jpeg" ? file : await (await send("preview", file)).blob());
  const scale = Math.min(1, THUMBNAIL_SIDE / Math.max(picture.width, picture.height));
  const canvas = element("canvas", { width: Math.ceil(scale * picture.width), height: Math.ceil(scale * picture.height) });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  picture.close();
  return canvas.toDataURL("image/jpeg", 0.7);
}

function authorization() {
  const typed = token.value.trim();
  return /^[!-~]+$/.test(typed) ? { Authorization: `Bearer ${typed}` } : {}; // fetch throws on some other text.
}

// It has no limits without the right token.
async function health() {
  return (await ask("health")).json();
}

async function captionOf(file, context) {
  // A browser shows a refusal in mid-upload only as a broken connection. It does the same for a file that is gone.
  const limit = (await health()).max_bytes;
  if (!limit) {
    checkToken();
    throw new Error("Enter the server's token above, and add the file again.");
  }
  if (file.size > limit) throw new Error(`The file is over the limit of ${limit / 1e6} MB.`);
  const content = await file.arrayBuffer().catch(() => Promise.reject(new Error("The file cannot be read. Add it again.")));
  const query = Object.keys(context).length ? `&${new URLSearchParams({ context: JSON.stringify(context) })}` : "";
  const answer = await (await send(`caption?mark=true${query}`, content)).json();
  const sure = answer.confidence_kind === "probability" ? ` (${Math.round(100 * answer.confidence)}% sure)` : "";
  return { caption: answer.caption, mark: answer.model_mark, sure };
}

function showFacts(names = []) {
  if ($("facts").children.length) return;
  for (const name of names) {
    const label = element("label", { textContent: `${name} ` });
    label.append(element("input", { name }));
    $("facts").append(label);
  }
  if (names.length) $("facts").append(element("span", { className: "faint", textContent: "Fill these in before you add a picture." }));
  $("facts").hidden = !names.length;
}

// A folder also holds notes, sidecars and thumbnails. The server chooses, as `captioner caption` does.
async function take(files) {
  try {
    const paths = files.map(({ name }) => name).filter((name) => name.includes("/"));
    const chosen = new Set(paths.length ? await (await send("choose", paths.join("\0"))).json() : []);
    const kept = files.filter(({ name }) => !name.includes("/") || chosen.has(name));
    const others = paths.filter((path) => !chosen.has(path));
    $("passed-over").textContent = others.length ? `Passed over ${others.length} of the folder's files, such as ${others[0]}.` : "";
    if (!kept.length) $("message").textContent = "That folder holds no pictures or clips.";
    add(kept.sort((one, other) => one.name.localeCompare(other.name, undefined, { numeric: true })));
  } catch (error) {
    $("message").textContent = error.message;
  }
}

async function filesIn(entry) {
  if (entry.isFile) return [{ file: await new Promise((...end) => entry.file(...end)), name: entry.fullPath.slice(1) }];
  const reader = entry.createReader();
  const found = [];
  for (let some; (some = await new Promise((...end) => reader.readEntries(...end))).length; ) {
    found.push(...(await Promise.all(some.map(filesIn))));
  }
  return found.flat();
}

// As `captioner caption` writes it: no spreadsheet runs a cell as a formula.
function saveCsv() {
  const formula = `(?=['\\s"]*[=+\\-@＝＋－＠])`;
  const guarded = (text, first) => text.replace(new RegExp(`^${formula}`), first).replace(new RegExp(`(?<=[;\\t\\r\\n])${formula}`, "g"), "'");
  const rows = results.filter((result) => result.caption !== undefined).map((result) => [guarded(result.name, "./"), guarded(result.caption, "'"), result.mark]);
  const lines = rows.map((cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\n");
  const table = new Blob(["\ufefffile,caption,model_mark\n", lines.join("")], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(table), download: "captions.csv" }).click();
}

async function checkToken() {
  const typed = token.value;
  const server = await health().catch((error) => void ($("message").textContent = error.message));
  if (!server) return;
  const isRight = Boolean(server.max_bytes);
  if (typed !== token.value) return; // A later check is under way.
  if (isRight) sessionStorage.setItem("token", typed);
  else $("access").hidden = false;
  $("limit").textContent = isRight ? `Each file may have up to ${server.max_bytes / 1e6} MB.` : "";
  $("base").textContent = new URL("v1", location);
  showFacts(server.context_columns);
  const verdict = isRight ? "Accepted." : typed && "That is not the token.";
  Object.assign($("verdict"), { textContent: verdict, className: isRight ? "faint" : "alarm" });
  const header = typed || !isRight ? '-H "Authorization: Bearer TOKEN" ' : "";
  $("command").textContent = `curl ${header}-F file=@photo.jpg ${new URL("caption", location)}`;
}

// A browser never sends a link's fragment. It is taken out of the address bar, where others could read it.
function takeToken() {
  token.value = location.hash.match(/^#token=(.+)/)?.[1] ?? sessionStorage.getItem("token") ?? "";
  history.replaceState(null, "", location.pathname);
  checkToken();
}

for (const id of ["files", "folder"]) {
  $(id).addEventListener("change", ({ target }) => {
    take([...target.files].map((file) => ({ file, name: file.webkitRelativePath || file.name })));
    target.value = "";
  });
}
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, async (event) => {
    event.preventDefault();
    $("drop").classList.toggle("over", name === "dragover");
    if (name !== "drop") return;
    const dropped = [...event.dataTransfer.items].filter((item) => item.kind === "file").map((item) => {
      const entry = item.webkitGetAsEntry();
      const file = item.getAsFile();
      return entry?.isDirectory ? filesIn(entry) : [{ file, name: file.name }];
    });
    if (dropped.length) take((await Promise.all(dropped)).flat());
  });
}
$("choose-folder").addEventListener("click", () => $("folder").click());
$("save").addEventListener("click", saveCsv);
$("clear").addEventListener("click", () => {
  if (!confirm("Remove all captions from this page?")) return;
  [results, waiting] = [[], []];
  showResults();
  keep();
});
addEventListener("pagehide", keep);
showResults();
token.addEventListener("input", checkToken);
addEventListener("hashchange", takeToken);
takeToken();
