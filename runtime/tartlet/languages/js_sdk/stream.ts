/** Generations: decode loops that stay in the backend, and what they give. */

import { type Candidates, Generation } from "tartlet:inferlet/forward@1.1.0";
import * as check from "./check";
import { call, drop, TartletError, translate } from "./errors";
import { Grammar } from "./grammar";
import { forget, ready } from "./loop";
import type { Model } from "./model";
import { Sampler } from "./sampler";
import type { Sequence } from "./sequence";

export interface GenerateOptions {
  /** Without it, a reply may go on until the context is full. */
  maxTokens?: number | null;
  /** Without it, the likeliest token is picked. */
  sampler?: Sampler | null;
  /** Strings and tokens that end the reply. */
  stop?: string | number | readonly (string | number)[] | null;
  ignoreEos?: boolean;
  grammar?: Grammar | null;
  /** How many of the likeliest tokens each step reports. */
  top?: number;
  entropy?: boolean;
}

export interface Candidate {
  token: number;
  logprob: number;
}

export interface Step {
  token: number;
  /** Whole characters, maybe none. */
  text: string;
  /** The model's own. */
  logprob: number;
  /** After the sampler's options and the grammar. */
  sampledLogprob: number;
  top: Candidate[];
  entropy: number | null;
}

/** What a generation appended. `tokens` includes what ended it; `text` stops before that. */
export interface Reply {
  text: string;
  tokens: number[];
  steps: Step[];
  logprob: number;
  finishReason: "stop" | "length" | "cancelled";
  stoppedBy: string | number | null;
  cachedTokens: number;
}

const OPTIONS = ["maxTokens", "sampler", "stop", "ignoreEos", "grammar", "top", "entropy"];

/** Iterate it with `for await`. The context holds exactly the steps that it has yielded. */
export class Stream implements AsyncIterableIterator<Step> {
  readonly #sequence: Sequence;
  readonly #options: GenerateOptions;
  readonly #ticket: bigint;
  readonly #steps: Step[] = [];
  #handle: Generation | undefined;
  #ending: Pick<Reply, "finishReason" | "stoppedBy"> | undefined;
  #yielded = 0;
  #cachedTokens = 0;
  #awaited = false;
  #interrupted = false;

  constructor(model: Model, sequence: Sequence, options: GenerateOptions, batched: boolean) {
    check.options(options, OPTIONS);
    const handle = call(() => Generation.create(sequence.handle));
    try {
      configure(handle, model, options);
      handle.setBatched(batched);
      sequence.claim();
      this.#ticket = handle.start();
    } catch (error) {
      drop(handle);
      throw translate(error);
    }
    [this.#handle, this.#sequence, this.#options] = [handle, sequence, { ...options }];
    sequence.work = this;
  }

  /** The steps yielded so far. Before the end, its `finishReason` is "cancelled". */
  get reply(): Reply {
    const steps = this.#steps.slice(0, this.#yielded);
    const ending = steps.length === this.#steps.length ? this.#ending : undefined;
    return {
      text: steps.map((step) => step.text).join(""),
      tokens: steps.map((step) => step.token),
      steps,
      logprob: steps.reduce((sum, step) => sum + step.logprob, 0),
      ...(ending ?? { finishReason: "cancelled", stoppedBy: null }),
      cachedTokens: this.#cachedTokens,
    };
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async next(): Promise<IteratorResult<Step, undefined>> {
    if (this.#interrupted) {
      const message = "the stream was cancelled, because its context was changed or closed.";
      throw new TartletError("cancelled", message);
    }
    const index = this.#yielded;
    await this.#advance(index + 1);
    const step = this.#yielded > index && this.#steps[index];
    return step ? { done: false, value: step } : { done: true, value: undefined };
  }

  /** Stops generating now. So does leaving `for await`, or changing the context. */
  async return(): Promise<IteratorResult<Step, undefined>> {
    this.#end();
    return { done: true, value: undefined };
  }

  /** All steps at once, or none. */
  async _collect(): Promise<Reply> {
    await this.#advance(Infinity);
    return this.reply;
  }

  _yieldToChange(): boolean {
    if (this.#awaited) return false;
    this.#interrupted = true;
    this.#end();
    return true;
  }

  /** Yields up to `count` steps in all, once they are there. */
  async #advance(count: number): Promise<void> {
    if (this.#awaited) throw new TartletError("busy", "another branch is reading this stream.");
    const steps = this.#steps;
    this.#awaited = true;
    try {
      while (this.#handle && !this.#ending && steps.length < count) {
        await ready(this.#ticket);
        if (this.#handle) this.#read(this.#handle);
      }
      while (this.#handle && this.#yielded < Math.min(count, steps.length)) {
        this.#sequence.tokens.push(steps[this.#yielded++].token);
      }
      if (this.#ending && this.#yielded === steps.length) this.#end();
    } catch (error) {
      this.#end();
      throw translate(error);
    } finally {
      this.#awaited = false;
    }
  }

  #read(handle: Generation): void {
    const { samples, texts, finished } = handle.read();
    const k = this.#options.top ?? 0;
    const top = k ? candidates(handle.top()) : [];
    const entropies = this.#options.entropy ? handle.entropies() : undefined;
    if (!this.#steps.length) this.#cachedTokens = handle.cachedTokens();
    texts.forEach((text, index) =>
      this.#steps.push({
        token: samples.tokens[index],
        text,
        logprob: samples.logprobs[index],
        sampledLogprob: samples.sampledLogprobs[index],
        top: top.slice(index * k, (index + 1) * k),
        entropy: entropies?.[index] ?? null,
      }),
    );
    if (!finished) return;
    this.#ending =
      handle.finishReason() === "stop"
        ? { finishReason: "stop", stoppedBy: handle.stopString() ?? this.#steps.at(-1)!.token }
        : { finishReason: "length", stoppedBy: null };
  }

  /** Cancels what still runs, and takes back the steps that were not yielded. */
  #end(): void {
    if (!this.#handle) return;
    drop(this.#handle);
    this.#handle = this.#sequence.work = undefined;
    forget(this.#ticket);
    this.#sequence.dropUnseen();
  }
}

export function candidates({ tokens, logprobs }: Candidates): Candidate[] {
  return Array.from(tokens, (token, index) => ({ token, logprob: logprobs[index] }));
}

function configure(handle: Generation, model: Model, options: GenerateOptions): void {
  const { maxTokens, sampler, grammar, top, entropy, ignoreEos } = options;
  if (maxTokens != null) handle.setMaxTokens(check.whole(maxTokens, "maxTokens"));
  if (top) handle.setTop(check.whole(top, "top"));
  if (entropy) handle.setEntropy(true);
  if (sampler != null) {
    if (!(sampler instanceof Sampler)) throw check.wrong("sampler", sampler, "a Sampler");
    sampler._lend((lent) => handle.setSampler(lent));
  }
  if (grammar != null) {
    if (!(grammar instanceof Grammar)) throw check.wrong("grammar", grammar, "a Grammar");
    handle.setGrammar(grammar._handle);
  }
  const stops = [options.stop ?? []].flat();
  const strings = stops.filter((stop) => typeof stop === "string");
  const tokens = stops.filter((stop) => typeof stop !== "string");
  if (strings.length) handle.setStopStrings(strings);
  if (tokens.length || ignoreEos) {
    handle.setStopTokens(check.wholes([...tokens, ...(ignoreEos ? [] : model.stopTokens)], "stop"));
  }
}
