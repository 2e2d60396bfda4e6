import * as sampling from "tartlet:inferlet/sampling@1.1.0";
import * as check from "./check";
import { call } from "./errors";

/** A constraint on what is generated. It is checked when it is made, and works with any model. */
export class Grammar {
  readonly _handle: sampling.Grammar;

  private constructor(make: () => sampling.Grammar) {
    this._handle = call(make);
  }

  /** JSON on one line that follows a JSON Schema. */
  static json(schema: object | string): Grammar {
    const text = typeof schema === "string" ? schema : check.json(schema, "the schema");
    return new Grammar(() => sampling.Grammar.json(text));
  }

  /** Text that the pattern matches whole. There are no look-arounds or back-references. */
  static regex(pattern: string): Grammar {
    return new Grammar(() => sampling.Grammar.regex(check.text(pattern, "the pattern")));
  }

  /** Exactly one of these strings. */
  static choice(options: readonly string[]): Grammar {
    if (!Array.isArray(options)) throw check.wrong("options", options, "an array of strings");
    const texts = options.map((option) => check.text(option, "an option"));
    return new Grammar(() => sampling.Grammar.choice(texts));
  }

  /** A context-free grammar, in llguidance's dialect of Lark. */
  static lark(text: string): Grammar {
    return new Grammar(() => sampling.Grammar.lark(check.text(text, "the grammar")));
  }
}
