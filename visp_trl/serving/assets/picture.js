// Gradio's own picture box opens and re-encodes a file, and shows only what the browser can. This one only uploads it.
const picture = (window.vispPicture = {
  choices: 0, // the examples count too
  // Write waits for this, or a press just after a drop would be for the picture before.
  async arrival() {
    while (Number(element.querySelector(".picture-box")?.dataset.choice) !== picture.choices) {
      await new Promise((resolve) => setTimeout(resolve, 50));
    }
  },
});

async function take(file) {
  const choice = ++picture.choices;
  // The server words the refusal of a file that has no path.
  const sent = file.size > props.max_bytes ? null : await upload(file).catch(() => null);
  if (choice === picture.choices) trigger("upload", { choice, name: file.name, path: sent?.path ?? null });
}

function takeFirst(event, files) {
  if (!files.length) return;
  event.preventDefault();
  take(files[0]);
}

element.addEventListener("click", (event) => {
  if (event.target.closest(".picture-box")) element.querySelector("input").click();
});
element.addEventListener("change", (event) => {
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
