const find = (selector) => document.querySelector(selector);
const [request, results, improve] = ["#request", ".results", "#improve"].map(find);
const [progress, writeButton, draft] = ["#progress", "#write", "#better"].map(find);
const target = find("[data-field=target]");
const idleProgress = progress.textContent;

let picture = Promise.resolve(null); // a file takes a moment to read, and a press of Write waits for it
let shown = null; // the server's last reply: the round, its HTML, and whether a typed comment can be saved
let writing = null; // aborts the Write that is under way
let exampleTarget = ""; // what an example put in the target's box, until the user types there
let isSaving = false;

class Disconnected extends Error {
  message = "The server cannot be reached. Nothing here is lost: try again when it is back.";
}

async function post(path, content, signal) {
  const body = JSON.stringify(content, (_, value) => value?.toWellFormed?.() ?? value);
  const address = new URL(`page/${path}`, location.origin + location.pathname);
  const reply = await fetch(address, { method: "POST", body, signal })
    .then((response) => response.json())
    .catch(() => Promise.reject(new Disconnected()));
  if (reply.error) throw new Error(reply.error.message);
  return reply;
}

// One problem is on show at a time, directly under what was pressed.
function showProblem(error, under) {
  find("#problem")?.remove();
  if (!error) return;
  const note = Object.assign(document.createElement("p"), { id: "problem", className: "problem", textContent: error.message });
  note.setAttribute("role", "alert");
  under.after(note);
  note.scrollIntoView({ block: "nearest" });
}

function showRound(reply) {
  shown = reply;
  find("#round").innerHTML = reply?.html ?? ""; // the server has escaped every text in it
  improve.hidden = !reply?.can_improve;
}

// Starts a Write, or with null ends it. The server drops the one before when its request is aborted.
function setWriting(controller) {
  writing?.abort();
  writing = controller;
  results.setAttribute("aria-busy", Boolean(writing));
  writeButton.textContent = writing ? "Writing…" : "Write";
  progress.textContent = writing ? "Writing…" : shown ? "" : idleProgress;
}

// The picture

function showPicture(source, note = "") {
  const image = find(".picture-box img");
  image.hidden = !source;
  if (source) image.src = source;
  find(".picture-box .note").textContent = note;
}

function choose(next, suggestedTarget = "") {
  picture = Promise.resolve(next);
  if (target && (target.value === exampleTarget || !target.value.trim())) target.value = exampleTarget = suggestedTarget;
  draft.value = "";
  showRound(null);
  setWriting(null);
  showProblem(null);
}

function read(file) {
  const limit = Number(find("#picture").dataset.maxBytes);
  return new Promise((resolve, reject) => {
    if (file.size > limit) throw new Error(`${file.name} is too large. The limit is ${limit / 1e6} MB.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

// The server makes the preview, since a browser shows fewer formats, and shows some otherwise than the model gets them.
async function preview(chosen, name) {
  showPicture(null, `Opening ${name}…`);
  try {
    const reply = await post("preview", await chosen);
    if (picture === chosen) showPicture(reply.preview);
  } catch (error) {
    if (picture !== chosen) return;
    const isKept = error instanceof Disconnected;
    if (!isKept) picture = Promise.resolve(null);
    showPicture(null, isKept ? name : "");
    showProblem(error, find(".picture-box"));
  }
}

function takeFirst(event, [file]) {
  if (!file || find("#picture").hidden) return;
  event.preventDefault();
  choose(read(file));
  preview(picture, file.name);
}

target?.addEventListener("input", () => (exampleTarget = ""));
find("#picture").addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.matches(".picture-box")) find("[type=file]").click();
  else if (button) {
    const { example, target: suggested } = button.dataset;
    choose(example ? { example: Number(example) } : null, suggested);
    showPicture(button.querySelector("img")?.src);
  }
});
find("[type=file]").addEventListener("change", (event) => {
  takeFirst(event, event.target.files);
  event.target.value = ""; // or choosing the same file again would be no change
});
// Anywhere on the page: a drop beside the box would otherwise leave it for the picture.
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => takeFirst(event, event.dataTransfer.files));
document.addEventListener("paste", (event) => {
  // Office programs copy a picture of the text along with it.
  const isTyping = event.target.matches("input, textarea") && event.clipboardData.types.includes("text/plain");
  if (!isTyping) takeFirst(event, event.clipboardData.files);
});

// Write

request.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !event.target.matches("textarea")) return;
  event.preventDefault();
  request.requestSubmit();
});
request.addEventListener("submit", async (event) => {
  event.preventDefault();
  const boxes = [...request.querySelectorAll("[data-field]")];
  const asked = {
    fields: Object.fromEntries(boxes.map((box) => [box.dataset.field, box.value])),
    controls: Object.fromEntries(new FormData(request)),
    k: Number(find("#k").value),
  };
  showProblem(null);
  setWriting(new AbortController());
  progress.scrollIntoView({ block: "nearest" });
  const { signal } = writing;
  try {
    const reply = await post("write", { ...asked, picture: await picture }, signal);
    if (signal.aborted) return;
    showRound(reply);
    setWriting(null);
    // On a phone the answer is below the button that asked for it.
    (find(".best") ?? find("#round [role=alert]")).scrollIntoView({ block: "nearest" });
    if (find(".picture-box .note").textContent) preview(picture, "the picture"); // chosen while the server was away
  } catch (error) {
    if (signal.aborted) return;
    setWriting(null);
    showProblem(error, writeButton);
  }
});

// Pick, Save, Undo and Copy

async function prefer(preference, under) {
  if (isSaving) return false;
  isSaving = true;
  const before = shown;
  try {
    const reply = await post("prefer", { ...preference, round: before.round, picture: await picture });
    if (shown !== before) return false;
    showProblem(null);
    showRound(reply);
    return true;
  } catch (error) {
    showProblem(error, under.isConnected ? under : writeButton);
    return false;
  } finally {
    isSaving = false;
  }
}

async function copy(button) {
  const comment = button.closest(".item").querySelector(".comment");
  try {
    await navigator.clipboard.writeText(comment.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(comment); // browsers keep the clipboard from a plain HTTP page on another computer
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

find("#round").addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button?.matches(".copy")) return copy(button);
  if (!button) return;
  const { action, place } = button.dataset;
  if (!(await prefer({ action, place: Number(place) }, button.parentElement))) return;
  const opposite = { pick: "undo_pick", undo_pick: "pick" }[action];
  (opposite ? find(`[data-action=${opposite}][data-place="${place}"]`) : draft).focus();
});
improve.addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = draft.value;
  if (!(await prefer({ action: "improve", text }, draft.parentElement))) return;
  if (draft.value === text) draft.value = "";
  find(".typed li:last-child").scrollIntoView({ block: "nearest" });
});
