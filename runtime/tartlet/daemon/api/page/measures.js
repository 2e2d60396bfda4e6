// What tokens can be coloured by, and what is plotted: probability, entropy, or a hook's record.

const RECORD = "record ";

/** The least and the most that each measure has been in a run. */
export class Ranges extends Map {
  add(token) {
    this.#widen("entropy", token.entropy);
    for (const [name, value] of token.records ?? []) this.#widen(RECORD + name, value);
  }

  #widen(key, value) {
    if (value == null) return;
    const range = this.get(key) ?? { low: Infinity, high: -Infinity, isWhole: true };
    range.isVector ||= Array.isArray(value);
    for (const number of Array.isArray(value) ? value : [value]) {
      if (number === null) continue;
      range.low = Math.min(range.low, number);
      range.high = Math.max(range.high, number);
      range.isWhole &&= Number.isInteger(number);
    }
    this.set(key, range);
  }

  get records() {
    return [...this.keys()].filter((key) => key.startsWith(RECORD));
  }
}

export class Measure {
  /** `key` is "probability", "entropy", one of `ranges.records`, or "" for none. */
  constructor(key, ranges) {
    this.key = key;
    this.name = nameOf(key);
    Object.assign(this, { low: 0, high: 1, isVector: false }, ranges.get(key));
    if (Math.abs(this.low) < this.high / 1000) this.low = Math.min(0, this.low);
  }

  /** A number, a list of them, or nothing. */
  of(token) {
    if (this.key.startsWith(RECORD)) return token.records?.get(this.name);
    if (this.key === "entropy") return token.entropy;
    if (this.key && token.logprob !== undefined) return Math.exp(token.logprob ?? -Infinity);
  }

  /** From 0 at its least to 1 at its most. */
  share(number) {
    return this.high > this.low ? (number - this.low) / (this.high - this.low) : 0;
  }

  /** From 0 to 1. It is the unlikely tokens that should stand out. */
  tint(token) {
    const value = this.of(token);
    if (typeof value !== "number") return 0;
    return this.key === "probability" ? 1 - value : this.share(value);
  }
}

export const nameOf = (key) => key.replace(RECORD, "");
