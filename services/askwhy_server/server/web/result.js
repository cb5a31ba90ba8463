// Requests explanations and displays the latest. A run links to the one that it is compared with.

import { createAnswerSection } from "./answer.js";
import { streamJson } from "./api.js";
import { AttackPanel } from "./attacks.js";
import { createContextSection } from "./context.js";
import { createNodes, getElement, setChildren } from "./dom.js";
import {
  focusDocument,
  getInput,
  setDocumentEnabled,
  showInputError,
  updateInput,
} from "./form.js";
import { applyTrial, buildContext, getReferences, listChanges } from "./input.js";
import { Progress } from "./progress.js";
import { createQuestionSection } from "./question.js";
import { createRequestSection } from "./snippets.js";

export const progress = new Progress();
getElement("progress").append(progress.element);
let currentRun = null;

const actions = {
  explainAnswer: (options) => explainInput(currentRun.input, options),
  editQuestion: (question) => {
    updateInput({ question });
    explainDraft();
  },
  switchDocument: (key, isEnabled) => {
    setDocumentEnabled(key, isEnabled);
    explainDraft();
  },
  editDocument: focusDocument,
  isStale: () => progress.isRunning,
  undo: () => {
    progress.reset("Restored the previous input.");
    updateInput(currentRun.previous.input);
    showRun(currentRun.previous);
  },
};

/** Clear the result, so that the next one is compared with nothing. */
export function clearResult() {
  progress.reset();
  currentRun?.attackPanel.stop();
  currentRun = null;
  getElement("output").hidden = true;
}

/** Explain the form's input. `options` may have the request's `answer`. */
export function explainDraft(options = {}, shouldScroll = true) {
  const input = getInput();
  const isBlank = !input.question.trim();
  showInputError(isBlank ? "Enter a question." : "");
  if (isBlank) getElement("question").focus();
  else explainInput(input, options, shouldScroll);
}

function explainTrial(input, trial) {
  updateInput(applyTrial(input, trial));
  getElement("result").focus({ preventScroll: true });
  explainInput({ ...getInput(), attackEdit: trial.context && trial.edit }, {});
}

function explainInput(input, options, shouldScroll = true) {
  const { top } = getElement("result").getBoundingClientRect();
  if (shouldScroll && (top < 0 || top > innerHeight / 2)) getElement("result").scrollIntoView();
  const baseRun = currentRun;
  progress.run(
    `Loading ${input.model ?? "the model"}. A first use may download it…`,
    async (signal) => {
      try {
        return await runStages(baseRun, input, options, signal);
      } catch (error) {
        // Unless another request replaces this one, remove pending scores and restore the switches.
        if (currentRun && !(signal.aborted && progress.isRunning)) showRun(currentRun);
        throw error;
      }
    },
  );
}

/** Show each stage of the response, and resolve to the final status message. */
async function runStages(baseRun, input, options, signal) {
  const request = {
    question: input.question,
    context: await buildContext(input),
    model: input.model,
  };
  const body = {
    ...request,
    ...options,
    attribute: input.attribute,
    verify: input.verify || undefined,
  };
  // A remote model may answer differently each time, and a focus is part of the displayed answer.
  if (options.focus && baseRun.model.remote) body.answer = baseRun.view.answer;
  let run;
  for await (const stage of streamJson("/ui/explain", body, signal)) {
    if (stage.model) {
      run = { input, options, model: stage.model, ...linkRun(baseRun, input) };
      run.attackPanel ??= createAttackPanel(input, request, stage.attacks);
      progress.setStage(`Running ${run.model.model}…`);
      continue;
    }
    const { view, path, attribute, is_pending: isPending } = stage;
    const { question, ...predictBody } = { ...request, queries: [{ question: input.question }] };
    Object.assign(run, { view, path, body: attribute ? { ...body, attribute } : predictBody });
    // A focus has its own probability, which must not be compared with a whole answer's.
    if (!options.focus) run.summary = { answer: view.answer, probability: view.probability };
    progress.setStage("Scoring what the answer rested on…");
    showRun(run, isPending);
  }
  return `Done, with ${run.model.model}.`;
}

/** A changed input is compared with `baseRun`. The same input keeps that run's comparison. */
function linkRun(baseRun, input) {
  if (!baseRun) return {};
  const changes = listChanges(baseRun.input, input);
  if (changes.length) return { previous: baseRun, changes };
  const { previous, summary, attackPanel } = baseRun;
  return { previous, changes: baseRun.changes, summary, attackPanel };
}

function createAttackPanel(input, request, attacks) {
  const { goldAnswers } = getReferences(input);
  return new AttackPanel(attacks, request, goldAnswers, (trial) => explainTrial(input, trial));
}

/** While scores are pending, earlier ones stay in place, dimmed, so that the layout is stable. */
function showRun(run, isPending = false) {
  const keepsScores = isPending && currentRun !== null;
  if (currentRun?.attackPanel !== run.attackPanel) {
    currentRun?.attackPanel.stop();
    getElement("attack-section").replaceChildren(run.attackPanel.element);
  }
  currentRun = run;
  getElement("output").hidden = false;
  getElement("output").classList.toggle("pending", isPending);
  setChildren(getElement("answer-section"), createAnswerSection(run, isPending, actions));
  setChildren(getElement("request-section"), !isPending && createRequestSection(run));
  if (keepsScores) return;
  setChildren(getElement("question-section"), createQuestionSection(run, actions));
  setChildren(getElement("context-section"), createContextSection(run, actions));
  setChildren(getElement("details-section"), createNodes(run.view.details));
}
