// The context: ranked documents with their switches, or the server's rendering of another kind.

import { createButton, createElement, createNodes } from "./dom.js";
import { getDocumentLabel, getFilledDocuments, getSentDocuments } from "./input.js";

/** `actions` has `switchDocument(key, isEnabled)` and `editDocument(key)`. */
export function createContextSection({ input, view }, actions) {
  if (input.kind !== "documents") return createNodes(view.context);
  const sentDocuments = getSentDocuments(input);
  const disabledDocuments = getFilledDocuments(input).filter(({ isEnabled }) => !isEnabled);
  const cards = [
    ...view.documents.map((entry) => createCard(input, sentDocuments[entry.index], entry, actions)),
    ...disabledDocuments.map((item) => createCard(input, item, {}, actions)),
  ];
  const title = view.documents[0]?.rank ? "Documents, by their effect" : "Documents";
  const notes = cards.length ? createNodes(view.context) : "The model was asked without any.";
  return [createElement("h2", {}, title), cards, createElement("div", { class: "hint" }, notes)];
}

function createCard(input, item, { rank, score, bar, text }, actions) {
  const label = getDocumentLabel(input, item);
  const toggle = createElement("input", {
    type: "checkbox",
    role: "switch",
    checked: item.isEnabled,
    "aria-label": `Use ${label}`,
    title: "Switch this document off or on, and ask again",
    "data-key": `switch-${item.key}`,
    onchange: () => actions.switchDocument(item.key, toggle.checked),
  });
  const edit = () => actions.editDocument(item.key);
  const header = createElement(
    "div",
    { class: "row" },
    toggle,
    createElement("h3", {}, createElement("bdi", {}, rank ? `${rank}. ${label}` : label)),
    !item.isEnabled && createElement("span", { class: "hint" }, "Switched off"),
    score && [createElement("span", { class: "score" }, score), createNodes(bar)],
    createButton("Edit", edit, { class: "quiet", "aria-label": `Edit ${label}` }),
  );
  const className = item.isEnabled ? "card document" : "card document disabled";
  return createElement("article", { class: className }, header, text && createNodes(text));
}
