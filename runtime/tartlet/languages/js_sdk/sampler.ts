import * as sampling from "tartlet:inferlet/sampling@1.1.0";
import * as check from "./check";
import { call, drop } from "./errors";

/** Penalties, bias and masks apply first; then temperature (0 is greedy), top-k, top-p, min-p. */
export interface SamplerOptions {
  temperature?: number | null;
  topK?: number | null;
  topP?: number | null;
  minP?: number | null;
  /** With a seed, a draw depends only on the distribution and the index of the new token. */
  seed?: number | bigint | null;
  repetitionPenalty?: number | null;
  frequencyPenalty?: number | null;
  presencePenalty?: number | null;
  /** A number to add to the logit of each of these tokens. */
  bias?: Readonly<Record<number, number>> | null;
  allowed?: readonly number[] | null;
  banned?: readonly number[] | null;
  /** Holds off the end of a generation. */
  minTokens?: number | null;
}

type Setter = (handle: sampling.Sampler, value: any, name: string) => void;

const SETTERS: Record<keyof SamplerOptions, Setter> = {
  temperature: (handle, value, name) => handle.setTemperature(check.number(value, name)),
  topK: (handle, value, name) => handle.setTopK(check.whole(value, name)),
  topP: (handle, value, name) => handle.setTopP(check.number(value, name)),
  minP: (handle, value, name) => handle.setMinP(check.number(value, name)),
  seed: (handle, value, name) => {
    const fits = typeof value === "bigint" && value === BigInt.asUintN(64, value);
    handle.setSeed(fits ? value : BigInt(check.whole(value, name, Number.MAX_SAFE_INTEGER)));
  },
  repetitionPenalty: (handle, value, name) =>
    handle.setRepetitionPenalty(check.number(value, name)),
  frequencyPenalty: (handle, value, name) => handle.setFrequencyPenalty(check.number(value, name)),
  presencePenalty: (handle, value, name) => handle.setPresencePenalty(check.number(value, name)),
  bias: (handle, value, name) => {
    if (value.constructor !== Object) throw check.wrong(name, value, "an object such as {7: -1}");
    const biases = Float32Array.from(Object.values(value), (bias) => check.number(bias, "a bias"));
    handle.setBias(check.wholes(Object.keys(value).map(Number), name), biases);
  },
  allowed: (handle, value, name) => handle.setAllowed(check.wholes(value, name)),
  banned: (handle, value, name) => handle.setBanned(check.wholes(value, name)),
  minTokens: (handle, value, name) => handle.setMinTokens(check.whole(value, name)),
};

/** How a token is drawn. It is checked when it is made. */
export class Sampler {
  readonly #options: SamplerOptions;

  constructor(options: SamplerOptions = {}) {
    check.options(options, Object.keys(SETTERS));
    this.#options = { ...options };
    this._lend(() => {});
  }

  /** Nothing tells when a sampler is no longer needed, so it holds no handle between uses. */
  _lend(use: (handle: sampling.Sampler) => void): void {
    const handle = call(() => sampling.Sampler.create());
    try {
      for (const [name, value] of Object.entries(this.#options)) {
        if (value != null) call(() => SETTERS[name as keyof SamplerOptions](handle, value, name));
      }
      use(handle);
    } finally {
      drop(handle);
    }
  }
}
