element.addEventListener("click", (event) => {
  const example = event.target.closest("[data-place]");
  if (example) trigger("select", { place: Number(example.dataset.place) });
});
