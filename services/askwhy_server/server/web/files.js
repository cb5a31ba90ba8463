// Loads files that are chosen, dropped or pasted: as documents, a table, an image or a log.

import { ApiError } from "./api.js";
import { getElement } from "./dom.js";
import { findModels, getInput, showInputError, updateInput } from "./form.js";
import { createDocument, getFilledDocuments } from "./input.js";
import { openLog } from "./log-picker.js";
import { encodeBase64 } from "./text.js";

// The server's limit for a request. A larger file is refused before it fills the tab's memory.
const MAX_FILE_BYTES = 32 * 2 ** 20;
const MAX_EDITABLE_TABLE_BYTES = 2 ** 18;
const LOG_NAME = /\.(jsonl?|ndjson|parquet|gz|bz2|xz|zst)$/i;
const TABLE_NAME = /\.(csv|tsv|xlsx)$/i;
const LOADERS = { documents: addDocument, table: setTable, image: setImage };

export function initializeFiles() {
  const [contextChooser, logChooser] = [getElement("context-file"), getElement("log-file")];
  for (const button of document.querySelectorAll("[data-accept]")) {
    button.onclick = () => {
      contextChooser.accept = button.dataset.accept;
      contextChooser.multiple = getInput().kind === "documents";
      contextChooser.click();
    };
  }
  getElement("open-log").onclick = () => logChooser.click();
  contextChooser.onchange = () => loadFiles(takeFiles(contextChooser), LOADERS[getInput().kind]);
  logChooser.onchange = () => loadFiles(takeFiles(logChooser), openLog);

  const overlay = getElement("drop-overlay");
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragenter = (event) => (overlay.hidden = !hasFiles(event));
  overlay.ondragleave = overlay.onclick = () => (overlay.hidden = true);
  document.ondragover = (event) => {
    if (hasFiles(event)) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    overlay.hidden = true;
    loadFiles([...event.dataTransfer.files], loadByType);
  };
  document.onpaste = ({ clipboardData }) => {
    // Copied spreadsheet cells come with a picture of them, which must not replace the text.
    if (!clipboardData.types.includes("text/plain"))
      loadFiles([...clipboardData.files], loadByType);
  };
}

/** Clearing the chooser lets it report the same file again. */
function takeFiles(chooser) {
  const files = [...chooser.files];
  chooser.value = "";
  return files;
}

async function loadFiles(files, load) {
  const messages = [];
  for (const file of files) {
    try {
      if (file.size > MAX_FILE_BYTES) throw new Error("the file is over the limit of 32 MiB");
      await load(file);
    } catch (error) {
      messages.push(`${file.name}: ${error.message}`);
    }
  }
  showInputError(messages.join("\n"));
}

async function loadByType(file) {
  if (file.type.startsWith("image/")) return setImage(file);
  if (LOG_NAME.test(file.name)) return openLog(file);
  if (!TABLE_NAME.test(file.name)) return addDocument(file);
  try {
    await openLog(file);
  } catch (error) {
    // The server finds no question and context columns in a sheet that is not a log.
    if (!(error instanceof ApiError && error.status === 400)) throw error;
    await setTable(file);
  }
}

async function addDocument(file) {
  const text = await decodeText(file);
  if (text === null) throw new Error("this is not UTF-8 text; paste its text instead");
  if (!text.trim()) throw new Error("the file is empty");
  const documents = [...getFilledDocuments(getInput()), createDocument({ id: file.name, text })];
  setContext("documents", documents);
}

async function setTable(file) {
  const text = file.size <= MAX_EDITABLE_TABLE_BYTES ? await decodeText(file) : null;
  const message = { file: await encodeBase64(file) };
  setContext("table", { text: text ?? "", name: file.name, message });
}

async function setImage(file) {
  setContext("image", await encodeBase64(file));
}

function setContext(kind, content) {
  if (!findModels(kind).length) throw new Error(`this server's model accepts no ${kind}`);
  updateInput({ kind, [kind]: content });
  getElement("question").focus();
}

/** Resolve to the text of `file`, or to null if it is binary or not UTF-8. */
async function decodeText(file) {
  const bytes = await file.arrayBuffer();
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    return text.includes("\0") ? null : text;
  } catch {
    return null;
  }
}
