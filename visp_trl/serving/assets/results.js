const find = (selector) => element.querySelector(selector);
const prefer = (place) => trigger("submit", { round: find(".results").dataset.round, place, text: find("input").value });

element.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.place) prefer(Number(button.dataset.place));
  if (button?.matches(".copy")) {
    const copying = navigator.clipboard.writeText(find(".best .comment").textContent);
    button.textContent = await copying.then(() => "Copied", () => "The browser refused");
    setTimeout(() => button.matches(".copy") && (button.textContent = "Copy"), 2000);
  }
});
element.addEventListener("submit", (event) => {
  event.preventDefault();
  prefer(null);
});

let shownRound = "";
watch("value", () => {
  const { round } = find(".results").dataset;
  if (find("input")) find("input").value = find("input").dataset.draft;
  // On a phone the answer is below the button that asked for it.
  const news = round && round !== shownRound ? find(".results") : find("[role=alert], [role=status]");
  news?.scrollIntoView({ block: "nearest" });
  shownRound = round;
});
