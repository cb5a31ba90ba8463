// Starts the page: lists the server's models, and opens the first example that one of them accepts.

import { fetchJson, resolveUrl } from "./api.js";
import { createButton, createElement, getElement } from "./dom.js";
import { initializeFiles } from "./files.js";
import {
  findModels,
  getInput,
  initializeForm,
  setModels,
  showInputError,
  updateInput,
} from "./form.js";
import { createInput } from "./input.js";
import { initializeLogPicker } from "./log-picker.js";
import { clearResult, explainDraft, progress } from "./result.js";
import { encodeBase64 } from "./text.js";

/** Explain an example or a log's row. A logged answer is explained if the model can score any text. */
function openRow(row, shouldScroll = true) {
  clearResult();
  updateInput(createInput(row));
  const { kind, model: name } = getInput();
  const model = findModels(kind).find((item) => item.model === name);
  if (!model) return showInputError(`This server's model accepts no ${kind}.`);
  const isLogged = row.logged_answer && model.capabilities?.generative;
  explainDraft(isLogged ? { answer: row.logged_answer } : {}, shouldScroll);
}

function openBlankInput() {
  clearResult();
  showInputError("");
  const input = createInput();
  updateInput({ ...input, kind: findModels(input.kind).length ? input.kind : getInput().kind });
  getElement("question").focus();
}

/** In the examples' file, an image is the name of a file beside it. */
async function loadExamples() {
  const examples = await fetchJson("/static/examples/index.json");
  for (const { context } of examples.filter((example) => example.context.image)) {
    const response = await fetch(resolveUrl(`/static/examples/${context.image}`));
    context.image = await encodeBase64(await response.blob());
  }
  return examples;
}

async function startPage() {
  const [{ models }, allExamples] = await Promise.all([fetchJson("/v1/models"), loadExamples()]);
  setModels(models);
  const examples = allExamples.filter((example) => findModels(createInput(example).kind).length);
  getElement("examples").replaceChildren(
    createElement("span", { class: "hint" }, "Examples"),
    ...examples.map((example) =>
      createButton(example.name, () => openRow(example), { class: "quiet" }),
    ),
  );
  if (!examples.length || getInput().question) return; // Keeps text typed while connecting.
  // A remote model's requests may cost money, so they wait for the user.
  if (models.some(({ remote }) => remote)) updateInput(createInput(examples[0]));
  else openRow(examples[0], false);
}

initializeForm(explainDraft);
initializeFiles();
initializeLogPicker(openRow);
getElement("new-question").onclick = openBlankInput;
progress.run("Connecting…", startPage);
