// Writes the displayed request as a curl command or a Python script, and copies it.

import { hasToken, resolveUrl } from "./api.js";
import { createButton, createElement, createHint } from "./dom.js";

const FORMATTERS = { curl: formatCurl, Python: formatPython };

/** A terminal interprets pasted control characters, and JSON.stringify escapes only those below 32. */
function formatJson(body, indent) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(body, null, indent).replace(
    /[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g,
    escape,
  );
}

/** The shell expands nothing in a quoted here-document, and no line of JSON equals its delimiter. */
function formatCurl(url, body) {
  return [
    `curl '${url.replaceAll("'", "%27")}' \\`,
    ...(hasToken() ? ['  --header "Authorization: Bearer $ASKWHY_TOKEN" \\'] : []),
    "  --header 'Content-Type: application/json' --data-binary @- <<'JSON'",
    formatJson(body, 2),
    "JSON\n",
  ].join("\n");
}

/** A request's JSON is a Python literal, except for the value `true`. */
function formatPython(url, body) {
  const literal = formatJson(body, 4).replace(/^( *"\w+": )true(,?)$/gm, "$1True$2");
  return [
    "import json",
    ...(hasToken() ? ["import os"] : []),
    "from urllib.request import Request, urlopen\n",
    `body = ${literal}`,
    'headers = {"Content-Type": "application/json"}',
    ...(hasToken() ? ['headers["Authorization"] = "Bearer " + os.environ["ASKWHY_TOKEN"]'] : []),
    `request = Request(${JSON.stringify(url)}, json.dumps(body).encode(), headers)`,
    "with urlopen(request) as response:",
    "    print(json.dumps(json.load(response), indent=2))\n",
  ].join("\n");
}

export function createRequestSection({ path, body, view }) {
  const status = createElement("span", { class: "hint", role: "status" });
  const code = createElement("pre", { hidden: true, tabindex: 0 });
  const copy = async (name, format) => {
    const text = format(resolveUrl(path), body);
    code.hidden = false;
    try {
      await navigator.clipboard.writeText(text);
      code.textContent = text.replace(/([\w+/]{48})[\w+/=]{200,}/g, "$1…"); // Elides base64.
      status.textContent = `Copied as ${name}.`;
    } catch {
      // Browsers give the clipboard only to pages on HTTPS or loopback.
      code.textContent = text;
      getSelection().selectAllChildren(code);
      status.textContent = "Press Ctrl+C to copy the selected text.";
    }
  };
  const buttons = Object.entries(FORMATTERS).map(([name, format]) =>
    createButton(`Copy as ${name}`, () => copy(name, format), { "data-key": name }),
  );
  return [
    createElement("h2", {}, "This request"),
    createElement("div", { class: "row" }, buttons, status),
    code,
    view.footer && createHint(view.footer),
  ];
}
