import { Pass } from "tartlet:inferlet/forward@1.1.0";
import * as kv from "tartlet:inferlet/kv@1.1.0";
import { advance, allMessages, awaitsTurn, type Chat, type Message, NO_CHAT } from "./chat";
import * as check from "./check";
import { call, DISPOSE, drop } from "./errors";
import { ready } from "./loop";
import { Model } from "./model";
import { Sequence } from "./sequence";
import { type Candidate, candidates, type GenerateOptions, type Reply, Stream } from "./stream";

export interface ContextOptions {
  /** By default the run's. */
  model?: Model | string | null;
  /** Variables for the chat template, such as `enable_thinking` and `tools`. */
  template?: object;
}

const FORKED = Symbol(); // The option by which `fork` hands the constructor its sequence.

/** A token history with its KV and its conversation. */
export class Context {
  readonly model: Model;
  readonly #sequence: Sequence;
  readonly #template: object;
  #chat: Chat = NO_CHAT;

  constructor(options: ContextOptions = {}) {
    check.options(options, ["model", "template"]);
    const { model, template = {} } = options;
    const sequence = (options as { [FORKED]?: Sequence })[FORKED];
    this.model = model instanceof Model ? model : Model.open(model ?? undefined);
    this.#template = sequence ? template : JSON.parse(check.json(template, "template"));
    this.#sequence =
      sequence ??
      new Sequence(
        call(() => kv.Sequence.create(this.model._handle)),
        [],
      );
  }

  get tokens(): number[] {
    return [...this.#sequence.tokens];
  }

  get length(): number {
    return this.#sequence.tokens.length;
  }

  /** The conversation so far, with the assistant's open turn. */
  get messages(): Message[] {
    return allMessages(this.#chat, this.model, this.#sequence.tokens).map((m) => ({ ...m }));
  }

  /** Adds raw input. Without `special`, the spelling of a special token stays text. */
  append(input: string | Iterable<number>, special = true): this {
    const tokens = typeof input === "string" ? this.#encode(input, special) : input;
    this.#sequence.splice(this.length, tokens);
    return this;
  }

  system(text: string): this {
    return this.#add("system", text);
  }

  user(text: string): this {
    return this.#add("user", text);
  }

  /** With `open`, the text is the start of an answer that the model continues. */
  assistant(text: string, options: { open?: boolean } = {}): this {
    check.options(options, ["open"]);
    if (!options.open) return this.#add("assistant", text);
    this.#advance(undefined, this.model._continue(text, false));
    return this;
  }

  tool(text: string): this {
    return this.#add("tool", text);
  }

  /** A copy-on-write branch. What waits to be computed is computed once for all branches. */
  fork(): Context {
    const options = {
      model: this.model,
      template: this.#template,
      [FORKED]: this.#sequence.fork(),
    };
    const branch = new Context(options);
    branch.#chat = this.#chat;
    return branch;
  }

  /** Appends a reply, or nothing if it fails. */
  async generate(options: GenerateOptions = {}): Promise<Reply> {
    const undo = this.#openTurn();
    try {
      return await new Stream(this.model, this.#sequence, options, true)._collect();
    } catch (error) {
      undo();
      throw error;
    }
  }

  /** Like `generate`, a step at a time. It starts at once. */
  stream(options: GenerateOptions = {}): Stream {
    const undo = this.#openTurn();
    try {
      return new Stream(this.model, this.#sequence, options, false);
    } catch (error) {
      undo();
      throw error;
    }
  }

  /** The likeliest next tokens, likeliest first. */
  async next(top = 10): Promise<Candidate[]> {
    if (!check.whole(top, "top")) throw check.wrong("top", top, "1 or more");
    const undo = this.#openTurn();
    const held: Disposable[] = [];
    try {
      // On a fork, so that looking disturbs no stream. It computes for both.
      const { handle } = this.#sequence.fork();
      held.push(handle);
      const pass = call(() => Pass.create(handle));
      held.unshift(pass);
      call(() => pass.setTop(top));
      await ready(call(() => pass.start(new Uint32Array())));
      return candidates(call(() => pass.top()));
    } catch (error) {
      undo();
      throw error;
    } finally {
      held.forEach(drop);
    }
  }

  /** Returns the pages now, rather than when the run ends. Closing again is harmless. */
  close(): void {
    this.#sequence.close();
  }

  [DISPOSE](): void {
    this.close();
  }

  #encode(text: string, special: boolean): number[] {
    const [{ tokens }, bos] = [this.#sequence, this.model._bos];
    if (tokens.length > 1 || (tokens.length && tokens[0] !== bos)) {
      return this.model._continue(text, special);
    }
    const ids = this.model.tokenize(text, special);
    if (bos === undefined) return ids;
    if (ids[0] === bos) ids.shift();
    return tokens.length ? ids : [bos, ...ids];
  }

  #add(role: string, text: string): this {
    this.#advance({ role, content: check.text(text, "a message's text") }, []);
    return this;
  }

  /** Opens the assistant's turn if one is due. Returns how to undo that. */
  #openTurn(): () => void {
    return awaitsTurn(this.#chat, this.length) ? this.#advance(undefined, []) : () => {};
  }

  #advance(message: Message | undefined, more: number[]): () => void {
    const [sequence, before] = [this.#sequence, this.#chat];
    const change = advance(before, this.model, sequence.tokens, this.#template, message);
    const old = sequence.splice(change.keep, [...change.added, ...more]);
    const length = this.length;
    this.#chat = change.chat;
    return () => {
      if (this.#chat === change.chat && this.length === length && sequence.idle) {
        sequence.splice(change.keep, old);
        this.#chat = before;
      }
    };
  }
}
