// The tokens of a run's sequences, built from its trace events. Forks share their common past.

import { Ranges } from "./measures.js";

/**
 * Tokens that one sequence has added in a row. A token has a `text`, a `kind` (append, generate or
 * picked), and the details that the trace has given. A sequence begins with an empty segment, whose
 * parent is the segment of its run.
 */
class Segment {
  tokens = [];
  children = [];
  marks = new Map(); // What `annotate` has said of its end, by sequence.
  start = 0;
  takenBack = false;
  closed = false; // A fork or a mark is at its end, so it can't grow.

  constructor(fields) {
    Object.assign(this, fields);
    this.parent?.children.push(this);
  }

  get end() {
    return this.start + this.tokens.length;
  }

  get isChosen() {
    return [...this.marks.values()].some((mark) => mark.chosen);
  }

  /** All tokens up to its end. */
  path() {
    const parts = [];
    for (let at = this; at; at = at.parent) parts.push(at.tokens);
    return parts.reverse().flat();
  }
}

export class Forest {
  ranges = new Ranges();
  sequenceCount = 0;
  generated = 0;
  full = false;
  #ids = 0;
  #clock = 0;
  #own = this.#newRun({});
  #children = new Map(); // By the id of their run.

  get top() {
    return this.#own.segment;
  }

  add(outer) {
    if (outer.event !== "child") return this.#apply(this.#own, outer);
    if (!this.#children.has(outer.run)) {
      const parent = (this.#children.get(outer.parent) ?? this.#own).segment;
      const title = `child ${outer.inferlet}, run ${outer.run}`;
      this.#children.set(outer.run, this.#newRun({ parent, title }));
    }
    this.#apply(this.#children.get(outer.run), outer.value);
  }

  closeAll() {
    [this.#own, ...this.#children.values()].forEach(close);
  }

  #apply(run, { event, sequence: number, ...fields }) {
    const sequence = run.sequences.get(number);
    if (event === "open") {
      const opened = this.#newSequence(run, number, fields.origin);
      opened.tip = this.#segment({ owner: opened, parent: run.segment, closed: true });
    } else if (event === "fork") {
      const tip = this.#endingAt(run.sequences.get(fields.parent).tip, fields.length);
      tip.closed = true;
      this.#newSequence(run, number).tip = tip;
    } else if (event === "append" || event === "generate") {
      this.#extend(sequence, event, fields);
    } else if (event === "read") {
      const tokens = sequence.tip.path();
      fields.indices.forEach((index, at) => this.#describe(tokens[index], fields.details[at]));
    } else if (event === "truncate") {
      const tip = this.#endingAt(sequence.tip, fields.length);
      for (let at = sequence.tip; at !== tip; at = at.parent)
        at.takenBack ||= at.owner === sequence;
      sequence.tip = tip;
    } else if (event === "annotate") {
      const { tip } = sequence;
      tip.marks.set(sequence, { ...tip.marks.get(sequence), ...fields });
      tip.closed = true;
      tip.changed = ++this.#clock;
    } else if (event === "begin" && sequence) {
      sequence.state = "busy";
      run.works.set(fields.work, sequence);
    } else if (event === "end" && run.works.has(fields.work)) {
      run.works.get(fields.work).state = "open";
      run.works.delete(fields.work);
    } else if (event === "close") {
      sequence.state = "closed";
    } else if (event === "exit" || event === "full") {
      this.full ||= event === "full";
      close(run);
    }
  }

  #extend(sequence, kind, { texts, details = [] }) {
    const { tip } = sequence;
    if (tip.owner !== sequence || tip.closed || tip.children.length) {
      sequence.tip = this.#segment({ owner: sequence, parent: tip, start: tip.end });
    }
    texts.forEach((text, at) => {
      const token = { text, kind };
      if (details[at]) this.#describe(token, details[at]);
      sequence.tip.tokens.push(token);
    });
    sequence.tip.changed = ++this.#clock;
    if (kind === "generate") this.generated += texts.length;
  }

  #describe(token, { picked, records, ...distribution }) {
    Object.assign(token, distribution);
    if (records) token.records = new Map(Object.entries(records));
    if (picked && token.kind === "append") {
      token.kind = "picked";
      this.generated++;
    }
    this.ranges.add(token);
  }

  /** The segment above `tip` that ends after `length` tokens. One is split if need be. */
  #endingAt(tip, length) {
    while (tip.tokens.length && tip.start >= length) tip = tip.parent;
    if (tip.end === length) return tip;
    // The tail stays the same object, since sequences end at it.
    const { id, owner, parent, start, changed, takenBack } = tip;
    const tokens = tip.tokens.splice(0, length - start);
    const head = new Segment({ id, owner, start, changed, takenBack, tokens, children: [tip] });
    head.parent = parent;
    parent.children[parent.children.indexOf(tip)] = head;
    Object.assign(tip, { id: ++this.#ids, parent: head, start: length });
    return head;
  }

  #newRun(fields) {
    return { segment: this.#segment(fields), sequences: new Map(), works: new Map() };
  }

  #newSequence(run, number, origin) {
    this.sequenceCount++;
    const sequence = { number, origin, state: "open" };
    run.sequences.set(number, sequence);
    return sequence;
  }

  #segment(fields) {
    return new Segment({ id: ++this.#ids, changed: ++this.#clock, ...fields });
  }
}

function close(run) {
  for (const sequence of run.sequences.values()) sequence.state = "closed";
}
