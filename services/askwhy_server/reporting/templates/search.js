const searchInput = document.getElementById("search");
const tagSelect = document.getElementById("tag");
const statusLabel = document.getElementById("shown");
const moreButton = document.getElementById("more");
const examples = [...document.querySelectorAll(".example")].map((node) => ({
  node,
  text: [...node.querySelectorAll(".text")].map((part) => part.textContent).join(" ").toLowerCase(),
  tags: node.dataset.tags.split(" "),
}));
const PAGE_SIZE = 20;
let visibleLimit = PAGE_SIZE;

function applyFilters() {
  const terms = searchInput.value.toLowerCase().split(/\s+/);
  let matchCount = 0;
  for (const { node, text, tags } of examples) {
    const isMatch = terms.every((term) => text.includes(term)) && (!tagSelect.value || tags.includes(tagSelect.value));
    matchCount += isMatch;
    node.hidden = !isMatch || matchCount > visibleLimit;
  }
  statusLabel.textContent = `${matchCount} of ${examples.length} match`;
  moreButton.hidden = matchCount <= visibleLimit;
}

for (const control of [searchInput, tagSelect]) {
  control.addEventListener("input", () => {
    visibleLimit = PAGE_SIZE;
    applyFilters();
  });
}
moreButton.addEventListener("click", () => {
  visibleLimit += 5 * PAGE_SIZE;
  applyFilters();
});
applyFilters();
