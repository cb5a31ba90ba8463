// The dialog that lists and searches the rows of a log or a data file.

import { fetchJson } from "./api.js";
import { createButton, createElement, enableArrowKeys, getElement } from "./dom.js";
import { formatAnswer, formatCount, shortenText } from "./text.js";

const MAX_LISTED_ROWS = 200;
const dialog = getElement("log-dialog");
let log;
let selectedRow;
let onSelect;

export function initializeLogPicker(callback) {
  onSelect = callback;
  getElement("log-search").oninput = renderRows;
  getElement("log-search").onkeydown = (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    event.preventDefault();
    dialog.querySelector(".log-row")?.focus();
  };
  getElement("close-log").onclick = () => dialog.close();
  getElement("show-log").onclick = showDialog;
}

/** Have the server parse `file`, and list its rows. */
export async function openLog(file) {
  const suffix = encodeURIComponent(file.name.match(/\.\w+$/)?.[0] ?? "");
  const button = getElement("open-log");
  button.ariaBusy = "true";
  try {
    log = await fetchJson(`/ui/rows?suffix=${suffix}`, { method: "POST", body: file });
  } finally {
    button.ariaBusy = null;
  }
  getElement("log-title").textContent = file.name;
  getElement("log-search").value = "";
  const textContent = `Rows of ${shortenText(file.name, 24)}`;
  Object.assign(getElement("show-log"), { hidden: false, textContent });
  getElement("log-problems").replaceChildren(log.problem_count ? createProblemList() : "");
  showDialog();
}

function showDialog() {
  renderRows();
  dialog.showModal();
  dialog.querySelector('[aria-current="true"]')?.focus();
}

function createProblemList() {
  return createElement(
    "details",
    { class: "problem" },
    createElement("summary", {}, `Skipped ${formatCount(log.problem_count, "invalid row")}`),
    log.problems.map((problem) => createElement("div", {}, problem)),
  );
}

function renderRows() {
  const terms = getElement("log-search").value.toLowerCase().split(/\s+/);
  const matches = log.rows.filter((row) => {
    const text = [row.id, row.question, row.logged_answer, row.gold_answers]
      .join(" ")
      .toLowerCase();
    return terms.every((term) => text.includes(term));
  });
  getElement("log-count").textContent = [
    `${matches.length.toLocaleString("en")} of ${formatCount(log.rows.length, "row")}.`,
    matches.length > MAX_LISTED_ROWS ? `The first ${MAX_LISTED_ROWS} are listed.` : "",
    log.rows.length < log.row_count
      ? `The file has ${formatCount(log.row_count, "row")}; split it to reach the others.`
      : "",
  ].join(" ");
  const list = createElement("div", {}, matches.slice(0, MAX_LISTED_ROWS).map(createRow));
  getElement("log-rows").replaceChildren(enableArrowKeys(list));
}

function createRow(row) {
  const details = [
    row.id,
    row.logged_answer !== null && `Logged: ${shortenText(formatAnswer(row.logged_answer), 120)}`,
    row.gold_answers && `Expected: ${shortenText(formatAnswer(row.gold_answers[0]), 60)}`,
  ].filter(Boolean);
  const content = [
    createElement("strong", { dir: "auto" }, row.question),
    createElement(
      "span",
      { class: "hint" },
      details.map((text) => createElement("bdi", {}, text)),
    ),
  ];
  const select = () => {
    selectedRow = row;
    dialog.close();
    onSelect(row);
  };
  return createButton(content, select, {
    class: "log-row",
    "aria-current": `${row === selectedRow}`,
  });
}
