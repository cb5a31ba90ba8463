// The input form. It edits a draft, of which each request takes a copy.

import { createButton, createElement, getElement, setChildren } from "./dom.js";
import { createDocument, createInput } from "./input.js";
import { formatCount } from "./text.js";

const TABLE_PLACEHOLDER = "Paste CSV or a spreadsheet's cells, or drop a CSV, TSV or XLSX file.";
const element = getElement("input");
let draft = createInput();
let models = [];

export function initializeForm(onSubmit) {
  element.onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  element.onkeydown = (event) => {
    // The question is one line, so Enter submits it without a modifier.
    const isQuestion = event.target.id === "question" && !event.shiftKey;
    if (event.key !== "Enter" || event.isComposing) return;
    if (!(event.ctrlKey || event.metaKey || isQuestion)) return;
    event.preventDefault();
    element.requestSubmit();
  };
  getElement("question").oninput = ({ target }) => (draft.question = target.value);
  getElement("table").oninput = ({ target }) => (draft.table = { text: target.value });
  getElement("model").onchange = ({ target }) => (draft.model = target.value);
  getElement("kinds").onchange = ({ target }) => updateInput({ kind: target.value });
  getElement("system").oninput = ({ target }) => setOption("system", target.value || undefined);
  getElement("attribute").onchange = ({ target }) => setOption("attribute", target.value);
  getElement("verify").onchange = ({ target }) => setOption("verify", target.checked);
  getElement("add-document").onclick = () => {
    updateInput({ documents: [...draft.documents, createDocument()] });
    focusDocument(draft.documents.at(-1).key);
  };
  renderForm();
}

export const getInput = () => structuredClone(draft);

/** Overwrite the draft's fields with those of `fields`. */
export function updateInput(fields) {
  draft = { ...draft, ...structuredClone(fields), attackEdit: undefined };
  renderForm();
}

export function setModels(descriptions) {
  models = descriptions;
  const kinds = [...element.elements.kind].map(({ value }) => value);
  updateInput({
    kind: [draft.kind, ...kinds].find((kind) => findModels(kind).length) ?? draft.kind,
  });
}

/** Return the models that accept `kind`. An unreachable model has no kinds, and may accept any. */
export function findModels(kind) {
  const names = kind === "documents" ? [kind, "passage"] : [kind];
  const accepted = names.map((name) => `CONTEXT_KIND_${name.toUpperCase()}`);
  return models.filter(
    ({ kinds }) => !kinds.length || kinds.some((item) => accepted.includes(item)),
  );
}

export function setDocumentEnabled(key, isEnabled) {
  const documents = draft.documents.map((item) =>
    item.key === key ? { ...item, isEnabled } : item,
  );
  updateInput({ documents });
}

export function focusDocument(key) {
  if (draft.kind !== "documents") updateInput({ kind: "documents" });
  element.querySelector(`[data-key="text-${key}"]`)?.focus();
}

export function showInputError(message) {
  const error = getElement("input-error");
  error.textContent = message;
  if (message) error.scrollIntoView({ block: "nearest" });
}

function setOption(name, value) {
  draft[name] = value;
  renderOptionsSummary();
}

function renderForm() {
  getElement("question").value = draft.question;
  for (const radio of element.elements.kind) {
    radio.checked = radio.value === draft.kind;
    radio.disabled = models.length > 0 && !findModels(radio.value).length;
    radio.parentElement.title = radio.disabled ? "This server's model does not accept it" : "";
    element.querySelector(`[data-kind="${radio.value}"]`).hidden = !radio.checked;
  }
  setChildren(getElement("document-editors"), draft.documents.map(createDocumentEditor));
  const [table, image] = [getElement("table"), getElement("image")];
  table.value = draft.table.text;
  table.placeholder = draft.table.message ? `${draft.table.name} is attached.` : TABLE_PLACEHOLDER;
  image.hidden = !draft.image;
  if (draft.image) image.src = `data:image/png;base64,${draft.image}`; // Browsers sniff the format.
  getElement("system").value = draft.system ?? "";
  getElement("attribute").value = draft.attribute;
  getElement("verify").checked = draft.verify;
  setChildren(getElement("history"), draft.history.length > 0 && createHistory());
  renderOptionsSummary();
  renderModels();
}

function renderModels() {
  const names = findModels(draft.kind).map(({ model }) => model);
  if (!names.includes(draft.model)) draft.model = names[0];
  const select = getElement("model");
  select.replaceChildren(
    ...names.map((name) => new Option(name, name, false, name === draft.model)),
  );
  select.hidden = names.length < 2;
}

function renderOptionsSummary() {
  const labels = [
    draft.attribute && `only the ${draft.attribute}`,
    draft.verify && "deletion tests",
    draft.system && "system message",
    draft.history.length && formatCount(draft.history.length, "earlier turn"),
  ].filter(Boolean);
  getElement("options-summary").textContent = labels.length ? `: ${labels.join(", ")}` : "";
}

function createDocumentEditor(item, index) {
  const name = `document ${index + 1}`;
  const title = createElement("input", {
    "aria-label": `Title of ${name}`,
    placeholder: item.id || "Title (optional)",
    dir: "auto",
    value: item.title,
    oninput: () => (item.title = title.value),
  });
  const text = createElement("textarea", {
    "aria-label": `Text of ${name}`,
    "data-key": `text-${item.key}`,
    placeholder: "Paste the text that the model was given, or drop files.",
    dir: "auto",
    rows: 3,
    oninput: () => (item.text = text.value),
  });
  text.value = item.text;
  const remove = () => {
    updateInput({ documents: draft.documents.filter((other) => other !== item) });
    getElement("add-document").focus();
  };
  const enable = () => setDocumentEnabled(item.key, true);
  return createElement(
    "div",
    { class: item.isEnabled ? "editor" : "editor disabled" },
    createElement(
      "div",
      { class: "row" },
      title,
      !item.isEnabled && createButton("Switch on", enable, { class: "quiet" }),
      createButton("×", remove, { class: "quiet icon", "aria-label": `Remove ${name}` }),
    ),
    text,
  );
}

function createHistory() {
  const turns = draft.history.map((turn) => {
    const oninput = ({ target }) => (turn.content = target.value);
    const text = createElement("textarea", { dir: "auto", rows: 2, oninput }, turn.content);
    return createElement("label", {}, `Earlier turn of the ${turn.role}`, text);
  });
  return [turns, createButton("Remove the history", () => updateInput({ history: [] }))];
}
