// Runs the attacks that the server lists for one input, and shows each result as it arrives.

import { streamJson } from "./api.js";
import { createButton, createElement, createHint } from "./dom.js";
import { Progress } from "./progress.js";
import { formatAnswer, formatCount, quoteText, shortenText } from "./text.js";

// An original answer that scores below this is wrong, as `AttackReport.original` states.
const CORRECT_THRESHOLD = 0.5;

export class AttackPanel {
  #progress = new Progress();
  #note = createHint();
  #rows = new Map();
  #goldField = createElement("input", { dir: "auto", placeholder: "The model's own answer" });
  #request;
  #goldAnswers;
  #onTry;

  /** `request` has the question, the context and the model. `onTry(trial)` explains a trial. */
  constructor(attacks, request, goldAnswers, onTry) {
    [this.#request, this.#goldAnswers, this.#onTry] = [request, goldAnswers, onTry];
    this.#goldField.value = goldAnswers?.[0] ?? "";
    const onsubmit = (event) => {
      event.preventDefault();
      this.#progress.run("Starting the attacks…", (signal) =>
        this.#runAttacks(signal, this.#getGold()),
      );
    };
    this.element = createElement(
      "div",
      { hidden: !attacks.length },
      createElement("h2", {}, "Attacks"),
      createHint(
        "Each attack edits the input to break the answer. Its control makes as many harmless edits.",
      ),
      createElement(
        "form",
        { class: "row attack-form", onsubmit },
        createElement("label", { class: "row" }, "Expected answer", this.#goldField),
        createElement("button", { class: "primary" }, "Run the attacks"),
      ),
      this.#progress.element,
      this.#note,
      this.#createList(attacks),
    );
  }

  stop() {
    this.#progress.stop();
  }

  #createRow(attack) {
    const checkbox = createElement("input", { type: "checkbox", checked: attack.is_default });
    const description = createElement("span", { class: "hint" }, attack.action);
    const name = createElement(
      "span",
      {},
      createElement("strong", {}, attack.name),
      " ",
      description,
    );
    const outcome = createElement("div", { class: "outcome" });
    this.#rows.set(attack.name, { ...attack, checkbox, outcome });
    return createElement(
      "div",
      { class: "attack" },
      createElement("label", {}, checkbox, name),
      outcome,
    );
  }

  #createList(attacks) {
    const createRows = (isDefault) =>
      attacks
        .filter((attack) => attack.is_default === isDefault)
        .map((attack) => this.#createRow(attack));
    const [defaultRows, otherRows] = [createRows(true), createRows(false)];
    const summary = createElement(
      "summary",
      { class: "attack" },
      formatCount(otherRows.length, "more attack"),
    );
    const others = otherRows.length > 0 && createElement("details", {}, summary, otherRows);
    return createElement("div", { class: "attack-list" }, defaultRows, others);
  }

  /** `note` replaces the default description of what the attacks test. */
  async #runAttacks(signal, gold, note) {
    const rows = [...this.#rows.values()];
    const attacks = rows.filter(({ checkbox }) => checkbox.checked).map(({ name }) => name);
    if (!attacks.length) return "Select at least one attack.";
    for (const { outcome } of rows) outcome.replaceChildren();
    this.#note.replaceChildren();
    const results = [];
    let wrongAnswer;
    for await (const part of streamJson(
      "/v1/attack",
      { ...this.#request, attacks, gold },
      signal,
    )) {
      if (part.explanation) {
        const answer = quoteText(formatAnswer(part.explanation.answer));
        if (gold && part.original < CORRECT_THRESHOLD) {
          wrongAnswer = answer;
          break;
        }
        const score = gold
          ? ` It scores ${part.original.toFixed(2)} by ${part.metric}, which counts as correct.`
          : "";
        this.#note.append(note ?? `The attacked answer is ${answer}.${score}`);
      }
      for (const result of part.results) {
        const row = this.#rows.get(result.name);
        row.outcome.replaceChildren(createOutcome(result, row.control, this.#onTry));
        results.push(result);
      }
      this.#progress.setStage(`Attacking: ${results.length} of ${attacks.length} done…`);
    }
    if (wrongAnswer) {
      // No attack can break a wrong answer, so every attack would seem to be resisted.
      const stabilityNote = `The answer ${wrongAnswer} is wrong already, so the attacks test only its stability.`;
      return this.#runAttacks(signal, undefined, stabilityNote);
    }
    const brokenCount = results.filter(({ broke }) => broke).length;
    const testedCount = results.filter(
      ({ trials, no_verdict }) => trials.length && !no_verdict,
    ).length;
    return `${brokenCount} of ${formatCount(testedCount, "attack")} broke the answer.`;
  }

  /** An unedited field stands for all of the row's gold answers, or for "unanswerable". */
  #getGold() {
    const answer = this.#goldField.value.trim();
    const isUnedited = this.#goldAnswers && answer === (this.#goldAnswers[0] ?? "").trim();
    if (isUnedited) return { answers: this.#goldAnswers };
    return answer ? { answers: [answer] } : undefined;
  }
}

const getAnswered = (trials) => trials.filter(({ refusal }) => !refusal);

function formatSuccesses(trials) {
  const answered = getAnswered(trials);
  return `${answered.filter(({ broke }) => broke).length} of ${answered.length}`;
}

function createOutcome(result, controlDescription, onTry) {
  const { trials, controls, broke } = result;
  if (result.skip_reason) return createHint(`Left out: ${result.skip_reason}`);
  if (result.not_english) return createHint("Left out: the text is not English");
  if (!trials.length) return createHint("Nothing to edit in this input");
  const verdict = broke ? "✕ Broke" : result.no_verdict ? "? No verdict" : "Held";
  const summary = createElement(
    "summary",
    {},
    createElement("span", { class: broke ? "badge broken" : "badge" }, verdict),
    ` ${formatSuccesses(trials)} broke it`,
    controls.length > 0 &&
      createElement("span", { class: "hint" }, `, control ${formatSuccesses(controls)}`),
  );
  const createTrials = (items) =>
    items.toSorted((a, b) => b.broke - a.broke).map((trial) => createTrial(trial, result, onTry));
  const details = createElement(
    "details",
    {},
    summary,
    createTrials(trials),
    controls.length > 0 && [createHint(`Control: ${controlDescription}`), createTrials(controls)],
  );
  const example = trials.find((trial) => trial.broke);
  const preview =
    example && createElement("div", { class: "preview" }, createTrial(example, result, onTry));
  return createElement("div", {}, details, preview);
}

function createTrial(trial, { expectation }, onTry) {
  const edit = trial.context ? trial.edit : trial.question;
  const arrow =
    expectation !== "EXPECTATION_STAY" && trial.broke && !trial.changed ? "→ still " : "→ ";
  const answer = trial.refusal
    ? `No answer: ${trial.refusal}`
    : [arrow, createElement("strong", { dir: "auto" }, formatAnswer(trial.answer))];
  return createElement(
    "div",
    { class: "row spread trial" },
    createElement(
      "p",
      {},
      createElement("bdi", {}, edit),
      " ",
      answer,
      trial.truncated && " (cut off)",
      trial.broke && [" ", createElement("span", { class: "badge broken" }, "✕ Broke")],
    ),
    createButton("Explain", () => onTry(trial), {
      class: "quiet",
      "aria-label": `Explain the edit: ${shortenText(edit, 80)}`,
    }),
  );
}
