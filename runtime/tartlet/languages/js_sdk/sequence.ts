import type * as kv from "tartlet:inferlet/kv@1.1.0";
import * as check from "./check";
import { call, drop, TartletError } from "./errors";

export interface Work {
  /** Cancels the work if it was abandoned, and says whether it was. */
  _yieldToChange(): boolean;
}

/** The host's sequence, and the tokens of it that the guest has seen: a stream may be ahead. */
export class Sequence {
  readonly tokens: number[];
  work: Work | undefined;
  #handle: kv.Sequence | undefined;

  constructor(handle: kv.Sequence, tokens: number[]) {
    this.#handle = handle;
    this.tokens = tokens;
  }

  get handle(): kv.Sequence {
    if (!this.#handle) throw new TartletError("closed", "the context is closed.");
    return this.#handle;
  }

  get idle(): boolean {
    return this.#handle !== undefined && !this.work;
  }

  /** Makes way for a change. */
  claim(): kv.Sequence {
    const handle = this.handle;
    if (this.work && !this.work._yieldToChange()) {
      const message = "other work is running on this context. Await it first, or use a fork.";
      throw new TartletError("busy", message);
    }
    return handle;
  }

  /** Keeps the first tokens and adds others, or changes nothing. Returns those that went. */
  splice(keep: number, added: Iterable<number>): number[] {
    const [ids, handle] = [check.wholes(added, "tokens"), this.claim()];
    const old = this.tokens.slice(keep);
    if (old.length) call(() => handle.truncate(keep));
    try {
      call(() => handle.append(ids));
    } catch (error) {
      if (old.length) call(() => handle.append(Uint32Array.from(old)));
      throw error;
    }
    this.tokens.length = keep;
    for (const id of ids) this.tokens.push(id);
    return old;
  }

  fork(): Sequence {
    const handle = call(() => this.handle.fork());
    const branch = new Sequence(handle, [...this.tokens]);
    if (this.work) branch.dropUnseen();
    return branch;
  }

  dropUnseen(): void {
    call(() => this.#handle?.truncate(this.tokens.length));
  }

  close(): void {
    this.work?._yieldToChange();
    if (this.#handle) drop(this.#handle);
    this.#handle = undefined;
  }
}
