// The question's words, each with its share. Activating a word edits it.

import { createButton, createElement, createHint, enableArrowKeys } from "./dom.js";
import { splitWords } from "./text.js";

/** `actions` has `editQuestion(question)` and `isStale()`. */
export function createQuestionSection({ input, view }, actions) {
  const { question } = input;
  const words = view.words.length ? convertSpans(question, view.words) : splitWords(question);
  const items = words.map((word, index) =>
    word.start === undefined
      ? createElement("span", { class: "word marker", style: word.style }, createLabel(word))
      : createWordButton(question, word, index, actions),
  );
  const attributes = { class: "word-list", role: "toolbar", "aria-label": "Words", dir: "auto" };
  return [
    createElement(
      "div",
      { class: "row spread" },
      createElement("h2", {}, "Question"),
      createHint("Choose a word to edit or delete it."),
    ),
    enableArrowKeys(createElement("div", attributes, items)),
    view.word_notes.map((note) => createHint(note)),
  ];
}

/** Convert the server's code point offsets to the UTF-16 offsets of JavaScript strings. */
function convertSpans(question, words) {
  const offsets = [0];
  for (const character of question) offsets.push(offsets.at(-1) + character.length);
  return words.map((word) => ({
    ...word,
    start: offsets[word.span?.[0]],
    end: offsets[word.span?.[1]],
  }));
}

function createLabel({ text, share }) {
  return [createElement("span", {}, text), share && createElement("small", { dir: "ltr" }, share)];
}

function createWordButton(question, word, index, actions) {
  const edit = () => {
    if (actions.isStale()) return;
    const field = createElement("input", {
      "aria-label": `Replace ${word.text}`,
      value: word.text,
    });
    const closeField = () => {
      field.onblur = null;
      field.replaceWith(button);
    };
    field.onblur = closeField;
    field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      closeField();
      button.focus();
      if (event.key === "Escape" || field.value === word.text) return;
      actions.editQuestion(replaceWord(question, word, field.value.trim()));
    };
    field.style.width = `${Math.max(button.offsetWidth, 96)}px`;
    button.replaceWith(field);
    field.focus();
    field.select();
  };
  const button = createButton(createLabel(word), edit, {
    class: "word",
    style: word.style,
    "data-key": `word-${index}`,
    "aria-label": [word.text, word.share].filter(Boolean).join(", "),
  });
  return button;
}

/** Deleting a word also deletes the space that it would leave in excess. */
function replaceWord(question, { start, end }, replacement) {
  const [before, after] = [question.slice(0, start), question.slice(end)];
  if (replacement) return before + replacement + after;
  if (!before) return after.trimStart();
  return (/^[\p{L}\p{N}]/u.test(after) ? before : before.trimEnd()) + after;
}
