// The user's input: its conversion from and to the API's messages, and the changes between two.

import { encodeBase64, quoteText, splitAtDifference } from "./text.js";

let documentCount = 0;

/** `key` identifies a document while it is edited, switched off or ranked. */
export function createDocument({ id = "", title = "", text = "" } = {}) {
  return { key: ++documentCount, id, title, text, isEnabled: true };
}

/** Convert an example or a log's row. `table.message` is dropped when `table.text` is edited. */
export function createInput(row = { question: "", context: { passage: "" } }) {
  const { question, context, gold_answers: goldAnswers, logged_answer: loggedAnswer } = row;
  return {
    question,
    ...convertContext(context),
    system: context.system,
    history: context.history ?? [],
    references: { question, goldAnswers, loggedAnswer },
    attribute: "",
    verify: false,
  };
}

function convertContext({ passage, documents, table, image }) {
  const items = documents?.items ?? [{ text: passage }];
  return {
    kind: table ? "table" : image ? "image" : "documents",
    documents: items.map(createDocument),
    table: { text: table?.csv ?? "", name: "The table", message: table },
    image: image ?? "",
  };
}

/** Return `input` with an attack trial's question and context. */
export function applyTrial(input, { question, context }) {
  return { ...input, question, ...(context && convertContext(context)) };
}

/** The gold and logged answers apply only to the question that they came with. */
export function getReferences(input) {
  return input.references.question === input.question ? input.references : {};
}

export const getFilledDocuments = (input) => input.documents.filter(({ text }) => text.trim());

export function getSentDocuments(input) {
  return getFilledDocuments(input).filter(({ isEnabled }) => isEnabled);
}

export function getDocumentLabel(input, item) {
  return item.title || item.id || `Document ${input.documents.indexOf(item) + 1}`;
}

/** Resolve to the `Context` message of `input`. A single unnamed document is a passage. */
export async function buildContext(input) {
  const { kind, system, history, table } = input;
  const conversation = { system, history: history.length ? history : undefined };
  if (kind === "image") return { image: input.image, ...conversation };
  if (kind === "table") {
    // Typed text is sent as a file, so that the server detects its delimiter and its header.
    return { table: table.message ?? { file: await encodeBase64(table.text) }, ...conversation };
  }
  const items = getSentDocuments(input).map(({ id, title, text }) => ({
    id: id || undefined,
    title: title || undefined,
    text,
  }));
  const isPassage = getFilledDocuments(input).length === 1 && items.length === 1;
  if (isPassage && !items[0].id && !items[0].title)
    return { passage: items[0].text, ...conversation };
  return { documents: { items }, ...conversation };
}

/** Describe each change from `before` to `after` that can change the answer. */
export function listChanges(before, after) {
  const isChanged = (key) => JSON.stringify(before[key]) !== JSON.stringify(after[key]);
  return [
    isChanged("question") && describeQuestionChange(before.question, after.question),
    listContextChanges(before, after, isChanged),
    isChanged("system") && "Edited the system message",
    isChanged("history") && "Edited the history",
    isChanged("model") && `Changed the model to ${after.model}`,
  ]
    .flat()
    .filter(Boolean);
}

function describeQuestionChange(before, after) {
  const [removed, added] = [
    splitAtDifference(before, after)[1],
    splitAtDifference(after, before)[1],
  ];
  if (removed && added) return `Changed ${quoteText(removed)} to ${quoteText(added)}`;
  if (removed) return `Deleted ${quoteText(removed)}`;
  return added ? `Added ${quoteText(added)}` : "Changed the question's spacing";
}

function listContextChanges(before, after, isChanged) {
  if (isChanged("kind")) return ["Replaced the context"];
  if (after.attackEdit && isChanged(after.kind)) {
    return [`Applied the attack's edit ${quoteText(after.attackEdit)}`];
  }
  if (after.kind !== "documents") return isChanged(after.kind) ? [`Changed the ${after.kind}`] : [];
  const unmatched = new Map(getFilledDocuments(before).map((item) => [item.key, item]));
  const changes = getFilledDocuments(after).map((item) => {
    const [old, label] = [unmatched.get(item.key), quoteText(getDocumentLabel(after, item))];
    unmatched.delete(item.key);
    if (!old) return `Added ${label}`;
    if (old.isEnabled !== item.isEnabled)
      return `Switched ${item.isEnabled ? "on" : "off"} ${label}`;
    return (old.text !== item.text || old.title !== item.title) && `Edited ${label}`;
  });
  const removedLabels = [...unmatched.values()].map((item) => getDocumentLabel(before, item));
  return [...changes, ...removedLabels.map((label) => `Removed ${quoteText(label)}`)];
}
