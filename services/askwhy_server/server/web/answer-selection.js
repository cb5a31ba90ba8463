// Turns a selection in the answer, made by pointer or keyboard, into a request's `focus`.

import { createButton, createElement, createHint, getArrowKeyIndex } from "./dom.js";
import { quoteText, splitWords } from "./text.js";

let handleSelectionChange = () => {};
document.addEventListener("selectionchange", () => handleSelectionChange());

/** Make `answerElement` selectable by word, and return the controls that go below it. */
export function createFocusSelector(answerElement, currentFocus, explainFocus) {
  const answer = answerElement.textContent;
  const words = splitWords(answer);
  let focus = "";
  let [anchorIndex, headIndex] = [-1, -1];
  const hint = createHint(
    "Select part of the answer to explain only that.",
    createElement("span", { class: "keyboard-hint" }, " Use ← →, Shift and Enter."),
  );
  hint.id = "focus-hint";
  const button = createButton("", () => explainFocus(focus), {
    class: "primary",
    hidden: true,
    "data-key": "answer",
    "aria-live": "polite",
  });

  // A touch on the button clears the selection, so an empty selection keeps `focus`.
  handleSelectionChange = () => {
    const selected = getSelectedWords(answerElement, words);
    if (!selected.length) return;
    focus = getUnambiguousText(answer, words, selected[0], selected.at(-1));
    button.textContent = `Explain ${quoteText(focus)}`;
    [button.hidden, hint.hidden] = [false, true];
  };
  const selectWords = (first, last) => {
    const [start, end] = [Math.min(first.start, last.start), Math.max(first.end, last.end)];
    const positions = [start, end].flatMap((offset) => findPosition(answerElement, offset));
    getSelection().setBaseAndExtent(...positions);
    handleSelectionChange();
  };
  answerElement.onclick = () => {
    const [start, end] = getSelectedOffsets(answerElement) ?? [];
    const word = words.find((item) => item.start <= start && start < item.end);
    const clicked = word ?? words.find((item) => item.end === start);
    if (start === end && clicked) selectWords(clicked, clicked);
  };
  answerElement.onkeydown = (event) => {
    if (event.key === "Enter" && focus) return explainFocus(focus);
    const index = getArrowKeyIndex(event, headIndex, words.length);
    if (index === null) return;
    event.preventDefault();
    headIndex = index;
    if (!event.shiftKey || anchorIndex < 0) anchorIndex = index;
    selectWords(words[anchorIndex], words[headIndex]);
  };
  answerElement.tabIndex = 0;
  answerElement.dataset.key = "answer";
  answerElement.setAttribute("aria-describedby", hint.id);

  const clearFocus = () => explainFocus(undefined);
  const clearButton = createButton("Explain the whole answer", clearFocus, {
    "data-key": "answer",
  });
  return createElement(
    "div",
    { class: "row focus-controls" },
    button,
    currentFocus ? clearButton : hint,
  );
}

/** The server explains the first occurrence of `focus`, so extend a later one to the left. */
function getUnambiguousText(answer, words, first, last) {
  const isFirstOccurrence = ({ start }) => answer.indexOf(answer.slice(start, last.end)) === start;
  const { start } = words.slice(0, words.indexOf(first) + 1).findLast(isFirstOccurrence);
  return answer.slice(start, last.end);
}

function getSelectedWords(element, words) {
  const [start, end] = getSelectedOffsets(element) ?? [0, 0];
  return start < end ? words.filter((word) => word.start < end && start < word.end) : [];
}

/** Return the selection's offsets in the text of `element`, or null if it starts elsewhere. */
function getSelectedOffsets(element) {
  const selection = getSelection();
  if (!selection.rangeCount || !element.contains(selection.anchorNode)) return null;
  const selected = selection.getRangeAt(0);
  const getOffset = (node, offset) => {
    const prefix = new Range();
    prefix.selectNodeContents(element);
    prefix.setEnd(node, offset);
    return prefix.toString().length;
  };
  return [
    getOffset(selected.startContainer, selected.startOffset),
    getOffset(selected.endContainer, selected.endOffset),
  ];
}

/** Return the text node at `offset` in the text of `element`, and the offset within that node. */
function findPosition(element, offset) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (offset > walker.nextNode().length) offset -= walker.currentNode.length;
  return [walker.currentNode, offset];
}
