// Builds DOM nodes. Strings always become text nodes: the page never parses HTML.

export const getElement = (id) => document.getElementById(id);

/** `attributes` may hold `on*` listeners. False, null and undefined values are skipped. */
export function createElement(tagName, attributes = {}, ...children) {
  const element = document.createElement(tagName);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    // The content security policy blocks the style attribute, but not the CSSOM.
    else if (name === "style") element.style.cssText = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

export function createButton(content, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, content);
}

export const createHint = (...content) => createElement("p", { class: "hint" }, content);

export const createProblem = (...content) => createElement("p", { class: "problem" }, content);

/** Convert the server's nodes: each is text, or [tagName, attributes, ...children]. */
export function createNodes(nodes) {
  return nodes.map((node) =>
    typeof node === "string" ? node : createElement(node[0], node[1], createNodes(node.slice(2))),
  );
}

/** Replace the children, and move the keyboard focus to the element with the same `data-key`. */
export function setChildren(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  const key = document.activeElement?.dataset.key;
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (!hadFocus) return;
  const candidates = [...parent.querySelectorAll("[data-key]")];
  const target = candidates.find((element) => element.dataset.key === key) ?? candidates[0];
  target?.focus({ preventScroll: true });
}

/** Make the buttons in `container` one tab stop, within which the arrow keys move the focus. */
export function enableArrowKeys(container) {
  const getButtons = () => [...container.querySelectorAll("button")];
  const setTabStop = (target) => {
    for (const button of getButtons()) button.tabIndex = button === target ? 0 : -1;
  };
  setTabStop(getButtons()[0]);
  container.addEventListener("focusin", ({ target }) => {
    if (target.matches("button")) setTabStop(target);
  });
  container.addEventListener("keydown", (event) => {
    const buttons = getButtons();
    const nextIndex = getArrowKeyIndex(event, buttons.indexOf(event.target), buttons.length);
    if (nextIndex === null || !event.target.matches("button")) return;
    event.preventDefault();
    buttons[nextIndex].focus();
  });
  return container;
}

/** Return the index to which `event` moves from `index` among `count` items, or null. */
export function getArrowKeyIndex(event, index, count) {
  const step = event.target.matches(":dir(rtl)") ? -1 : 1;
  const nextIndex = {
    ArrowRight: index + step,
    ArrowLeft: index - step,
    ArrowDown: index + 1,
    ArrowUp: index - 1,
    Home: 0,
    End: count - 1,
  }[event.key];
  if (nextIndex === undefined || event.altKey || event.metaKey || !count) return null;
  return Math.max(0, Math.min(count - 1, nextIndex));
}
