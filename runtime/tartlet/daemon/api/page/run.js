// Runs the inferlet in the editor, and hands its events to the panes.

import { batches, request } from "./api.js";
import * as fields from "./arguments.js";
import { $, setText } from "./dom.js";
import { Forest } from "./forest.js";
import * as inferlet from "./inferlet.js";
import * as inspector from "./inspector.js";
import * as output from "./output.js";
import * as problem from "./problem.js";
import * as snippets from "./snippets.js";
import { Stopwatch } from "./stopwatch.js";

const DRAW_MS = 80;
const DRAWING_SHARE = 0.25; // Of the time. The rest is left to the user's input.
const JSON_TYPE = "application/json";

export class Run {
  #connection = new AbortController();
  #forest = new Forest();
  #stopwatch = new Stopwatch();
  #id = null;
  #usage = null;
  #ending = null;
  #timer = null;
  #pause = DRAW_MS;
  #stopped = false;
  #inputOpen = true;
  #messages = null; // A list, once it has asked for one or was sent one.
  #sent = Promise.resolve();

  async execute() {
    problem.clear();
    showState("starting");
    let launched;
    try {
      const { signal } = this.#connection;
      launched = await inferlet.prepare(signal);
      const order = { inferlet: launched, model: $("model").value || null, args: fields.read() };
      const options = { inferlet: launched.ref, model: order.model, stream: true, trace: "tokens" };
      const body = `${JSON.stringify(options).slice(0, -1)}, "args": ${order.args}}`;
      const response = await request("POST", "v1/runs", { body, type: JSON_TYPE, signal });
      output.clear();
      $("as-code").hidden = false;
      $("as-code").onclick = () => snippets.show(order, this.#messages);
      for await (const batch of batches(response)) {
        batch.forEach((event) => this.#take(event));
        this.#timer ??= setTimeout(() => this.#draw(), this.#pause);
      }
      if (!this.#ending) throw new Error("The connection closed before the run had ended.");
      if (this.#ending.type === "error") throw this.#ending.value;
      showState("done");
    } catch (error) {
      showState(this.#stopped ? "stopped" : "failed");
      // Its lines are those of the source that has run.
      const isShown = !launched || launched.source === inferlet.current?.source;
      if (!this.#stopped) problem.show(error, isShown ? inferlet.current?.filename : null);
    }
    this.#connection.abort();
    this.#allowInput(false);
    this.#forest.closeAll();
    if (!this.#id) return;
    this.#draw();
    inspector.showWinner();
  }

  /** By its id where it has one, so that its last events still arrive. */
  stop() {
    this.#stopped = true;
    if (this.#id) request("DELETE", `v1/runs/${this.#id}`).catch(() => this.hangUp());
    else this.hangUp();
  }

  hangUp() {
    this.#stopped = true;
    this.#connection.abort();
  }

  send(text) {
    (this.#messages ??= []).push(text);
    output.add({ type: "message", value: text });
    output.flush();
    this.#tell("POST", { body: JSON.stringify(text), type: JSON_TYPE });
  }

  endInput() {
    this.#messages ??= [];
    this.#allowInput(false);
    this.#tell("DELETE");
  }

  /** One request at a time, or a later one could arrive first. */
  #tell(method, options) {
    showState("running");
    this.#stopwatch.noteInput();
    const send = () => request(method, `v1/runs/${this.#id}/input`, options);
    this.#sent = this.#sent.then(send).catch(problem.show);
  }

  #take(event) {
    const { type, value } = event;
    if (type === "started") {
      this.#id = value;
      this.#allowInput(true);
      showState("running");
    } else if (type === "trace") {
      this.#forest.add(value);
      this.#stopwatch.add(value);
    } else if (type === "receiving" && this.#inputOpen) {
      this.#messages ??= [];
      showState("waiting", "waiting for a message");
      if (document.activeElement === $("run")) $("message").focus();
    } else if (type === "usage") {
      this.#usage = value;
    }
    if (["output", "log", "result"].includes(type)) output.add(event);
    if (["result", "error"].includes(type)) this.#ending = event;
  }

  #allowInput(allowed) {
    // Not to Run, where the Enter that was meant for a message would start the next run.
    if (!allowed && $("input").contains(document.activeElement)) $("output").focus();
    this.#inputOpen = allowed;
    for (const control of $("input").elements) control.disabled = !allowed;
  }

  #draw() {
    const began = performance.now();
    clearTimeout(this.#timer);
    this.#timer = null;
    inspector.draw(this.#forest);
    output.flush();
    const usage = this.#usage;
    const { generated, full } = this.#forest;
    const { seconds } = this.#stopwatch;
    const facts = [
      `run ${this.#id}`,
      `${(full && usage?.generated_tokens) || generated} generated`,
      generated && seconds && !full && `${Math.round(generated / seconds)} tokens/s`,
      usage && `${usage.computed_tokens} computed · ${usage.cached_tokens} cached`,
    ];
    setText($("usage"), facts.filter(Boolean).join(" · "));
    this.#pause = Math.max(DRAW_MS, (performance.now() - began) / DRAWING_SHARE);
  }
}

function showState(name, text = name) {
  $("state").className = name;
  setText($("state"), text);
}
