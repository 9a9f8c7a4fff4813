element.addEventListener("click", (event) => {
  const example = event.target.closest("[data-place]");
  if (example) trigger("select", { choice: ++window.vispPicture.choices, place: Number(example.dataset.place) });
});
