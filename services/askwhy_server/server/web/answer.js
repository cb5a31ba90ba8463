// The answer, beside the previous one, with the controls that choose which answer is explained.

import { createFocusSelector } from "./answer-selection.js";
import { createButton, createElement, createHint, createProblem } from "./dom.js";
import { getReferences } from "./input.js";
import { formatAnswer, shortenText, splitAtDifference, splitWords } from "./text.js";

const MAX_LISTED_CHANGES = 4;
let typedAnswer = ""; // Kept so that the user can correct an answer that the server refuses.

/** `actions` has `explainAnswer({answer, focus})` and `undo()`. */
export function createAnswerSection(run, isPending, actions) {
  const { view, previous, pendingCard } = run;
  const canScore = isPending || run.path === "/v1/explain";
  // A selection that was made while the scores were pending outlasts their arrival.
  const canReuse = canScore && pendingCard?.answer === view.answer;
  const card = canReuse ? pendingCard.card : createCurrentCard(run, canScore, actions);
  run.pendingCard = isPending ? { card, answer: view.answer } : null;
  return [
    previous && createChangeList(run, actions),
    createElement("div", { class: "answers" }, previous && createPreviousCard(run), card),
    view.warnings.map((warning) => createProblem(warning)),
    createAlternatives(run, canScore, actions.explainAnswer),
  ];
}

function createCurrentCard(run, canScore, actions) {
  const { view, previous, options, model } = run;
  const answerElement = options.focus
    ? createAnswerText(view.answer_parts, "mark")
    : createComparedText(view.answer, previous?.summary.answer, "ins");
  answerElement.id = "answer";
  const explainFocus = (focus) => actions.explainAnswer({ answer: options.answer, focus });
  const canFocus = canScore && model.capabilities?.generative && splitWords(view.answer).length > 1;
  return createCard(
    [previous && "Now", getAnswerLabel(run)].filter(Boolean).join(": ") || "Answer",
    view.probability && `${options.focus ? "outlined part's " : ""}probability ${view.probability}`,
    answerElement,
    canFocus && createFocusSelector(answerElement, options.focus, explainFocus),
  );
}

function getAnswerLabel({ input, options }) {
  if (options.answer === undefined) return "";
  const isLogged = options.answer === getReferences(input).loggedAnswer;
  return `${isLogged ? "Logged" : "Given"} answer`;
}

function createCard(title, note, ...content) {
  const heading = [createElement("h2", {}, title), note && createHint(note)];
  const header = createElement("div", { class: "row spread" }, heading);
  return createElement("div", { class: "card" }, header, content);
}

function createPreviousCard({ previous, view }) {
  const { answer, probability } = previous.summary;
  const text = createComparedText(answer, view.answer, "del");
  text.id = "previous-answer";
  const title = ["Before", getAnswerLabel(previous)].filter(Boolean).join(": ");
  const card = createCard(title, probability && `probability ${probability}`, text);
  card.classList.add("previous");
  return card;
}

function createComparedText(answer, otherAnswer, tagName) {
  const isCompared = answer && otherAnswer !== undefined;
  const parts = isCompared ? splitAtDifference(answer, otherAnswer) : [formatAnswer(answer)];
  return createAnswerText(parts, tagName);
}

function createAnswerText([before, marked, after], tagName) {
  const content = [before, marked && createElement(tagName, {}, marked), after];
  return createElement("p", { class: "answer-text", dir: "auto" }, content);
}

function createChangeList({ changes, previous, view, options }, actions) {
  const omittedCount = changes.length - MAX_LISTED_CHANGES;
  const listed = changes.slice(0, MAX_LISTED_CHANGES).join("; ");
  const text = omittedCount > 0 ? `${listed}; and ${omittedCount} more.` : `${listed}.`;
  const isComparable = options.answer === undefined && previous.options.answer === undefined;
  const verdict = previous.summary.answer === view.answer ? "is the same" : "changed";
  const conclusion = isComparable && createElement("strong", {}, ` The answer ${verdict}.`);
  return createElement(
    "div",
    { class: "row spread changes" },
    createElement("p", {}, text, conclusion),
    createButton("Undo", actions.undo, { "data-key": "undo" }),
  );
}

/** List the logged and gold answers, and let the user explain one of them or any other. */
function createAlternatives({ input, options, view }, canScore, explainAnswer) {
  const { loggedAnswer, goldAnswers } = getReferences(input);
  const createReference = (label, answer) => {
    const explain = () => explainAnswer({ answer });
    const attributes = {
      class: "quiet",
      "aria-label": `Explain it: the ${label.toLowerCase()} answer`,
    };
    return createElement(
      "span",
      { class: "reference" },
      `${label}: `,
      createElement("bdi", {}, shortenText(formatAnswer(answer), 200)),
      canScore && answer !== view.answer && createButton("Explain it", explain, attributes),
    );
  };
  const explainOwn = () => explainAnswer({});
  return createElement(
    "div",
    { class: "row alternatives" },
    loggedAnswer != null &&
      options.answer !== loggedAnswer &&
      createReference("Logged", loggedAnswer),
    goldAnswers && createReference("Expected", goldAnswers[0] ?? ""),
    options.answer !== undefined &&
      createButton("Explain the model's own answer", explainOwn, { class: "quiet" }),
    canScore && createOtherAnswerButton(explainAnswer),
  );
}

function createOtherAnswerButton(explainAnswer) {
  const attributes = { "data-key": "other-answer" };
  const field = createElement("input", {
    ...attributes,
    "aria-label": "Answer to explain",
    dir: "auto",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    typedAnswer = field.value;
    explainAnswer({ answer: typedAnswer });
  };
  const submitButton = createElement("button", attributes, "Explain this answer");
  const form = createElement("form", { class: "row", onsubmit }, field, submitButton);
  const showForm = ({ target }) => {
    target.replaceWith(form);
    field.value = typedAnswer;
    field.focus();
    field.select();
  };
  return createButton("Explain another answer…", showForm, { ...attributes, class: "quiet" });
}
