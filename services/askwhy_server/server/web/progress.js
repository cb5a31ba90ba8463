// Shows one operation's stage, elapsed time, Stop button and error, in place.

import { createButton, createElement } from "./dom.js";

export class Progress {
  #stage = createElement("span", { role: "status" });
  #elapsed = createElement("span", { class: "elapsed", "aria-hidden": "true" });
  #stopButton = createButton("Stop", () => this.stop(), { hidden: true });
  #error = createElement("div", { role: "alert" });
  #line = createElement("div", { class: "row" }, this.#stage, this.#elapsed, this.#stopButton);
  #controller = null;
  element = createElement("div", { class: "progress" }, this.#line, this.#error);

  get isRunning() {
    return this.#controller !== null;
  }

  setStage(text) {
    this.#stage.textContent = text;
  }

  stop() {
    if (this.isRunning) this.reset("Stopped.");
  }

  /** Abort any operation, and clear the error. */
  reset(text = "") {
    this.#controller?.abort();
    this.#controller = null;
    this.#setRunning(false);
    this.#error.replaceChildren();
    this.setStage(text);
  }

  /** Replace any running operation with `operation(signal)`, which resolves to a final message. */
  async run(stage, operation) {
    this.reset(stage);
    const { signal } = (this.#controller = new AbortController());
    const startTime = performance.now();
    const timer = setInterval(() => {
      if (signal.aborted) return;
      this.#elapsed.textContent = `${Math.round((performance.now() - startTime) / 1000)} s`;
    }, 1000);
    this.#setRunning(true);
    try {
      const message = await operation(signal);
      if (!signal.aborted) this.reset(message);
    } catch (error) {
      if (signal.aborted) return;
      this.reset();
      const retryButton = createButton("Try again", () => this.run(stage, operation));
      const message = createElement("span", {}, `Failed: ${error.message}`);
      const buttons = [retryButton, createButton("Dismiss", () => this.reset())];
      this.#error.append(createElement("div", { class: "problem row" }, message, buttons));
    } finally {
      clearInterval(timer);
    }
  }

  #setRunning(isRunning) {
    this.element.classList.toggle("running", isRunning);
    this.#stopButton.hidden = !isRunning;
    this.#elapsed.textContent = "";
  }
}
