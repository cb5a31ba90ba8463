// Segments, compares, formats and encodes text.

const wordSegmenter = new Intl.Segmenter(undefined, { granularity: "word" });

/** Return the words and punctuation marks of `text`, with UTF-16 `start` and `end` offsets. */
export function splitWords(text) {
  return [...wordSegmenter.segment(text)]
    .filter(({ segment }) => segment.trim())
    .map(({ segment, index }) => ({ text: segment, start: index, end: index + segment.length }));
}

/** Split `text` into the words that begin `otherText` too, the differing words, and the rest. */
export function splitAtDifference(text, otherText) {
  const [words, otherWords] = [splitWords(text), splitWords(otherText)];
  const maxCount = Math.min(words.length, otherWords.length);
  let [prefixCount, suffixCount] = [0, 0];
  const isEqualAt = (index) => words.at(index).text === otherWords.at(index).text;
  while (prefixCount < maxCount && isEqualAt(prefixCount)) prefixCount++;
  while (prefixCount + suffixCount < maxCount && isEqualAt(-1 - suffixCount)) suffixCount++;
  const differing = words.slice(prefixCount, words.length - suffixCount);
  if (!differing.length) return [text, "", ""];
  const [start, end] = [differing[0].start, differing.at(-1).end];
  return [text.slice(0, start), text.slice(start, end), text.slice(end)];
}

export function shortenText(text, maxLength) {
  return text.length <= maxLength ? text : `${text.slice(0, maxLength - 1).toWellFormed()}…`;
}

export const quoteText = (text) => `“${shortenText(text, 48)}”`;

export const formatAnswer = (answer) => answer || "(no answer)";

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Resolve to the base64 encoding of a Blob's bytes, or of a string's UTF-8. */
export function encodeBase64(content) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(new Blob([content]));
  });
}
